"""deviced beside its peers, on the work in contestants/course.py.

python benchmarks/peers.py PEERS_PYTHON [CHART.png]
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from chart import draw
from isolation import stay_on_loopback
from timing import print_table

CONTESTANTS = Path(__file__).with_name("contestants")
SAME_HOST, TCP = "same-host", "tcp"


class Entry(NamedTuple):
    name: str
    route: str
    package: str
    command: list[str]


PEERS = [
    Entry("TensorFlow remote eager", TCP, "tensorflow-cpu", ["with_tensorflow.py"]),
    Entry("PyTorch RPC", TCP, "torch", ["with_torch.py", TCP]),
    Entry("Arrow Flight", TCP, "pyarrow", ["with_flight.py"]),
    Entry("PyTorch RPC", SAME_HOST, "torch", ["with_torch.py", SAME_HOST]),
    Entry("Ray actor", SAME_HOST, "ray", ["with_ray.py"]),
]
OURS = [
    Entry(f"deviced, {interface}", route, "deviced", ["with_deviced.py", interface, route])
    for route in (TCP, SAME_HOST)
    for interface in ("blocking", "asyncio")
]
# For each figure: its name, and how many times better than the best peer it is to be by route.
TARGETS = {
    "queued": ("queued small ops", {SAME_HOST: 20, TCP: 20}),
    "round_trip": ("one op and its result", {SAME_HOST: 2.5, TCP: 1}),
    "up": ("128 MiB up", {SAME_HOST: 3, TCP: 1.2}),
    "down": ("128 MiB down", {SAME_HOST: 3, TCP: 1.2}),
}

Results = list[tuple[Entry, dict[str, float]]]


def enter(python: str, entries: list[Entry]) -> Results:
    results = []
    for entry in entries:
        ask = f"import importlib.metadata as m; print(m.version({entry.package!r}))"
        found = Path(python).exists() and subprocess.run([python, "-c", ask], capture_output=True)
        if not found or found.returncode:
            print(f"Skipped {entry.name}: {entry.package} is not installed.")
            continue
        command = [python, CONTESTANTS / entry.command[0], *entry.command[1:]]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=900)
        if ran.returncode:
            sys.exit(f"{entry.name} failed:\n{ran.stderr[-3000:]}")
        if entry in PEERS:
            entry = entry._replace(name=f"{entry.name} {found.stdout.decode().strip()}")
        results.append((entry, json.loads(ran.stdout.splitlines()[-1])))
    return results


def print_figures(results: Results) -> None:
    rows = [
        [
            entry.name,
            entry.route,
            f"{figures['queued']:,.0f}" if "queued" in figures else "",
            f"{figures['round_trip'] * 1e6:.0f}" + ("" if "queued" in figures else " (no op)"),
            f"{figures['up'] / 1e9:.2f}",
            f"{figures['down'] / 1e9:.2f}",
        ]
        for entry, figures in results
    ]
    header = ["", "Route", "Queued ops/s", "Round trip, µs", "Up, GB/s", "Down, GB/s"]
    print_table("Beside its peers", header, rows)


def print_ratios(peers: Results, ours: Results) -> None:
    """On the same host every peer counts, whatever its route. A round trip must run an op."""
    rows = []
    for key, (work, targets) in TARGETS.items():
        for route, target in targets.items():

            def speed(figures: dict[str, float], key: str = key) -> float:
                return 1 / figures[key] if key == "round_trip" else figures[key]

            rivals = [
                speed(figures)
                for entry, figures in peers
                if route in (SAME_HOST, entry.route)
                and ("queued" in figures or key in ("up", "down"))
            ]
            if rivals:
                ratios = [speed(figures) / max(rivals) for e, figures in ours if e.route == route]
                cells = [f"{each:.2f}x{'' if each >= target else ', MISSED'}" for each in ratios]
                rows.append([work, route, *cells, f"{target}x"])
    print_table(
        "Speed over the best peer's", ["Work", "Route", "Blocking", "asyncio", "Target"], rows
    )


def main(peers_python: str, chart: str | None = None) -> None:
    if stay_on_loopback():
        peers = enter(peers_python, PEERS)
    else:
        print(
            f"Skipped {', '.join(each.name for each in PEERS)}: no network namespace can be made."
        )
        peers = []
    ours = enter(sys.executable, OURS)
    print_figures(peers + ours)
    print_ratios(peers, ours)
    if chart:
        draw([(f"{e.name} ({e.route})", e in OURS, figures) for e, figures in peers + ours], chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
