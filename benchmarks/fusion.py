"""Fused graphs beside NumPy, jax.jit, numexpr and ONNX Runtime, on the work in functions.py.

python benchmarks/fusion.py PEERS_PYTHON [SIZE...]
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import deviced
from functions import CASES, DTYPES, HOST_CASES, SIZES, assert_close, operands_for, seconds_per_call
from isolation import stay_on_loopback
from timing import print_table

PEERS = ["NumPy", "jax.jit", "numexpr", "ONNX Runtime"]

Case = tuple[str, str, str]  # A function's name, a size and a dtype.
Figures = dict[str, float]


def measure(executor: deviced.Executor, name: str, size: str, dtype: str) -> Figures:
    function, operands = partial(CASES[name].function, np), operands_for(name, size, dtype)
    with executor.create_stream() as stream:
        resident = [x if isinstance(x, float) else stream.upload(x) for x in operands]
        stream.sync()
        began = time.perf_counter()
        graph = deviced.trace(function, *resident)
        traced = time.perf_counter()
        primitive = executor.get_or_create_primitive(graph)
        ended = time.perf_counter()
        figures = {"compile": ended - traced, "trace and compile": ended - began}
        assert primitive.cache_status == "miss"
        assert_close(stream.run(primitive, *resident), function(*operands))
        for way, call in {
            "fused": partial(stream.run, primitive, *resident),
            "traced": partial(stream.run, function, *resident),
            "unfused": partial(function, *resident),
        }.items():
            figures[way] = seconds_per_call(call, size, lambda _: stream.sync())
    kernels = executor.explain(graph).kernels
    figures["predicted"] = sum(each.predicted_seconds for each in kernels)
    figures["measured"] = sum(each.measured_seconds for each in kernels)
    return figures


def print_times(results: dict[Case, Figures], size: str) -> None:
    unit, scale = ("µs", 1e6) if size == "small" else ("ms", 1e3)
    columns = ["fused", "traced", "unfused", *PEERS]
    rows = [
        [name, dtype, *(f"{scale * x[each]:.1f}" if each in x else "" for each in columns)]
        for (name, its_size, dtype), x in results.items()
        if its_size == size
    ]
    print_table(f"{size} {SIZES[size]}, {unit} for each call", ["function", "type", *columns], rows)


def print_ratios(results: dict[Case, Figures]) -> None:
    def row(slower: str, faster: str, wanted: str, takes: Callable[[str], bool]) -> list[str]:
        ratios = {
            " ".join(case): x[slower] / x[faster]
            for case, x in results.items()
            if slower in x and takes(case[1])
        }
        if not ratios:
            return [f"{slower} / {faster}", wanted, "not measured", "", ""]
        ends = (f"{ratios[x]:.2f} ({x})" for x in (f(ratios, key=ratios.get) for f in (min, max)))
        return [
            f"{slower} / {faster}",
            wanted,
            f"{statistics.geometric_mean(ratios.values()):.2f}",
            *ends,
        ]

    wanted = {"NumPy": "mean 5", "jax.jit": "mean 2", "ONNX Runtime": "each 1", "unfused": "each 1"}
    header = ["ratio of times", "target", "geometric mean", "lowest", "highest"]
    large = [row(x, "fused", wanted.get(x, ""), "small".__ne__) for x in (*PEERS, "unfused")]
    large.append(row("predicted", "measured", "each 0.5 to 2", "small".__ne__))
    print_table("Large and odd inputs", header, large)
    small = [row(x, "fused", "", "small".__eq__) for x in (*PEERS, "unfused")]
    print_table("Small inputs", header, small)
    stages = ("compile", "trace and compile")
    print_table("Compiling, all inputs", header, [row(f"jax {x}", x, "2", bool) for x in stages])
    print()
    for who in (*stages, *(f"jax {each}" for each in stages)):
        if times := sorted(1e3 * each[who] for each in results.values() if who in each):
            median = statistics.median(times)
            print(f"{who}: {times[0]:.0f} to {times[-1]:.0f} ms, median {median:.0f}")


def main(peers_python: str, *sizes: str) -> None:
    python = peers_python
    if not stay_on_loopback() or not Path(python).exists():
        print("Only NumPy is timed: the peers are not installed, or cannot be isolated.")
        python = sys.executable
    command = [python, Path(__file__).with_name("contestants") / "compilers.py"]
    results: dict[Case, Figures] = {}
    with (
        deviced.local_server() as address,
        deviced.connect(address) as client,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peers,
    ):
        executor = client.get_or_create_executor("cpu:0")
        executor.get_or_create_primitive(deviced.trace(np.exp, np.ones(1)))  # Loads the compiler.
        for size in sizes or SIZES:
            for case in ((name, size, dtype) for name in HOST_CASES for dtype in DTYPES):
                print(json.dumps(case), file=peers.stdin, flush=True)
                theirs = json.loads(peers.stdout.readline())
                time.sleep(0.2)  # Their threads spin for a while.
                results[case] = theirs | measure(executor, *case)
                time.sleep(0.2)
            print_times(results, size)
    print_ratios(results)


if __name__ == "__main__":
    main(*sys.argv[1:])
