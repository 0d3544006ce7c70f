"""Times rival workloads in turns, so that a noisy moment hits them all alike."""

import inspect
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

ROUNDS = 9


class Workload(NamedTuple):
    """`run(count)` does the work `count` times and checks the result. It may be a coroutine."""

    run: Callable[[int], Any]
    count: int


async def done(outcome: Any) -> Any:
    """Lets one benchmark drive both clients."""
    return await outcome if inspect.isawaitable(outcome) else outcome


async def seconds_each(
    workloads: Mapping[str, Workload], rounds: int = ROUNDS, pause: float = 0
) -> dict[str, float]:
    """Returns each workload's median time for one repetition. A first round warms up."""
    samples: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(rounds + 1):
        for name, (run, count) in workloads.items():
            time.sleep(pause)
            start = time.perf_counter()
            await done(run(count))
            samples[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        print(f"| {' | '.join(map(str.ljust, row, widths))} |")
