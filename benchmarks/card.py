"""gpu:0 beside CuPy, torch.compile and jax.jit.

python benchmarks/card.py PEERS_PYTHON
"""

import json
import statistics
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import deviced
from functions import CARD_CASES, CASES, assert_close, operands_for, seconds_per_call
from isolation import stay_on_loopback
from timing import print_table

DEVICE = "gpu:0"
PEERS = {"cupy": "CuPy", "torch": "torch.compile", "jax": "jax.jit"}
NEW_CLIENT = f"""
import json, sys, time, numpy as np, deviced
connect = deviced.connect
began = time.perf_counter()
stream = connect(sys.argv[1]).get_or_create_executor("{DEVICE}").create_stream()
assert stream.download(stream.run(lambda x: np.exp(x) + 1, np.zeros(4, "float32")))[0] == 2
print(json.dumps(dict(seconds=time.perf_counter() - began)), flush=True)
sys.stdin.read()
"""


def ask_peer(python: str, question: str) -> dict[str, float]:
    """A peer that fails is reported, and leaves its column empty."""
    script = Path(__file__).with_name("contestants") / "on_a_card.py"
    ran = subprocess.run([python, script, question], capture_output=True, text=True)
    if ran.returncode:
        print(f"Skipped {question}: {ran.stderr.strip().splitlines()[-1:]}")
        return {}
    return json.loads(ran.stdout.splitlines()[-1])


def measure(executor: deviced.Executor, case: str) -> tuple[float, int]:
    """Returns the time, and the bytes that no way of computing it could avoid moving."""
    function, operands = partial(CASES[case].function, np), operands_for(case, "card", "float32")
    with executor.create_stream() as stream:
        resident = [x if isinstance(x, float) else stream.upload(x) for x in operands]
        graph = deviced.trace(function, *resident)
        call = partial(stream.run, executor.get_or_create_primitive(graph), *resident)
        assert_close(call(), function(*operands))
        seconds = seconds_per_call(call, "card", lambda _: stream.sync())
    return seconds, sum(getattr(each, "nbytes", 0) for each in (*graph.operands, *graph.outputs))


def print_functions(
    ours: dict[str, tuple[float, int]], theirs: dict[str, dict[str, float]]
) -> None:
    seconds, moved = ours["copy"]
    # The quickest copy that anyone made, ours included.
    bandwidth = moved / min(seconds, *(each.get("copy", seconds) for each in theirs.values()))
    rows = [
        [
            case,
            f"{1e3 * seconds:.3f}",
            f"{moved / seconds / bandwidth:.0%}",
            *(f"{x[case] / seconds:.2f}x" if case in x else "" for x in theirs.values()),
        ]
        for case, (seconds, moved) in ours.items()
    ]
    header = ["function", "ms", f"of a copy's {bandwidth / 1e9:.0f} GB/s", *PEERS.values()]
    print_table("float32; each peer's time as a multiple of ours", header, rows)
    print("\nTargets: memory-bound functions at 80% and 2x CuPy; matmul at 0.97x CuPy or better.")


def print_clients(address: str, client: deviced.Client, python: str) -> None:
    times, used = [], []
    with ExitStack() as clients:
        for _ in range(32):
            command = [sys.executable, "-c", NEW_CLIENT, address]
            new = clients.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            times.append(json.loads(new.stdout.readline())["seconds"])
            used.append(client.device_state(DEVICE).memory_used or 0)
    ours = statistics.median(times)
    print(f"The card's memory in use: {used[0] >> 20} MiB with 1 client, {used[-1] >> 20} with 32.")
    print(f"A new client's first result: {1e3 * ours:.1f} ms.")
    if alone := [each["seconds"] for _ in range(4) if (each := ask_peer(python, "first"))][1:]:
        theirs = statistics.median(alone)
        print(f"A new CuPy process's: {1e3 * theirs:.0f} ms, {theirs / ours:.1f}x (target 10x).")


def main(peers_python: str) -> None:
    python = peers_python if stay_on_loopback() and Path(peers_python).exists() else sys.executable
    theirs = {each: ask_peer(python, each) for each in PEERS}
    with deviced.local_server() as address, deviced.connect(address) as client:
        executor = client.get_or_create_executor(DEVICE)
        print(executor.device.physical_device_desc)
        print_clients(address, client, python)
        print_functions({case: measure(executor, case) for case in CARD_CASES}, theirs)


if __name__ == "__main__":
    main(*sys.argv[1:])
