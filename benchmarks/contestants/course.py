"""The work that every contestant does, and its timing. It needs only NumPy.

A contestant has four methods, which may be coroutines:

    queued(count)   adds ONES to a remote vector `count` times, waits once, and returns the sum
    round_trip()    adds two remote vectors, and returns the sum
    upload(array)   returns once the remote side holds the array
    download()      returns that array
"""

import asyncio
import inspect
import json
import socket
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

ONES = np.ones(256, np.float32)
QUEUED = 5000
ROUND_TRIPS = 500
BULK_BYTES = 128 << 20
WARM_UPS, ROUNDS = 3, 9


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


async def done(outcome: Any) -> Any:
    return await outcome if inspect.isawaitable(outcome) else outcome


async def median_seconds(work: Callable[[], Any], check: Callable[[Any], Any]) -> float:
    times = []
    for _ in range(WARM_UPS + ROUNDS):
        start = time.perf_counter()
        result = await done(work())
        times.append(time.perf_counter() - start)
        assert await done(check(result))
        del result
    return statistics.median(times[WARM_UPS:])


async def run_course(contestant: Any) -> None:
    """Prints the figures as JSON."""
    bulk = np.random.default_rng(0).random(BULK_BYTES // 4, np.float32)

    async def round_trips() -> list[np.ndarray]:
        return [await done(contestant.round_trip()) for _ in range(ROUND_TRIPS)]

    async def arrived(_: object) -> bool:
        is_equal = np.array_equal(await done(contestant.download()), bulk)
        bulk[0] += 1  # So that the next upload is not the same as this one.
        return is_equal

    figures = {}
    if hasattr(contestant, "queued"):
        sums = lambda: contestant.queued(QUEUED)  # noqa: E731
        figures["queued"] = QUEUED / await median_seconds(sums, lambda x: (x == QUEUED + 1).all())
    seconds = await median_seconds(round_trips, lambda sums: (np.array(sums) == 2).all())
    figures["round_trip"] = seconds / ROUND_TRIPS
    figures["up"] = BULK_BYTES / await median_seconds(lambda: contestant.upload(bulk), arrived)
    await done(contestant.upload(bulk))
    seconds = await median_seconds(contestant.download, lambda x: np.array_equal(x, bulk))
    figures["down"] = BULK_BYTES / seconds
    print(json.dumps(figures), flush=True)


def run(contestant: Any) -> None:
    asyncio.run(run_course(contestant))
