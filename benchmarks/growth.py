"""Whether memory, threads and descriptors stay flat over long use."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

import deviced
from servers import SAME_HOST, TCP, server_for
from timing import print_table


def many_ops(arguments: dict[str, Any], stream: deviced.Stream, lap: int) -> None:
    total = ones = stream.upload(np.ones(256, np.float32))
    for _ in range(1_000_000):
        total = stream.run("add", total, ones)
    assert (stream.download(total) == 1_000_001).all()


def many_shapes(arguments: dict[str, Any], stream: deviced.Stream, lap: int) -> None:
    for rows in range(100 * lap + 1, 100 * lap + 101):
        for columns in range(1, 101):
            total = stream.run("sum", stream.run("ones", shape=(rows, columns)))
        assert stream.download(total) == rows * columns


def many_connections(arguments: dict[str, Any], stream: deviced.Stream, lap: int) -> None:
    values = np.ones(1 << 18)
    for _ in range(1000):
        with deviced.connect(**arguments) as client:
            own = client.get_or_create_executor("cpu:0").create_stream()
            assert own.download(own.run("negative", values))[-1] == -1


WORK: dict[str, Callable[[dict[str, Any], deviced.Stream, int], None]] = {
    "1,000,000 ops": many_ops,
    "10,000 shapes": many_shapes,
    "1,000 connections": many_connections,
}


def usage(processes: list[psutil.Process]) -> list[tuple[float, int, int]]:
    time.sleep(5)  # Pools give back their idle memory meanwhile.
    return [
        (each.memory_info().rss / 1e6, each.num_threads(), each.num_fds()) for each in processes
    ]


def measure(route: str) -> list[list[str]]:
    rows = []
    with server_for(route) as arguments, deviced.connect(**arguments) as client:
        executor = client.get_or_create_executor("cpu:0")
        stream = executor.create_stream()
        processes = [psutil.Process(pid) for pid in (None, client.server_info().pid, executor.pid)]
        for name, work in WORK.items():
            laps = []
            for lap in range(2):  # The first is the warm-up.
                work(arguments, stream, lap)
                laps.append(usage(processes))
            cells = [
                f"{after[0]:.0f} MB ({after[0] - before[0]:+.1f}), "
                f"{after[1] - before[1]:+}, {after[2] - before[2]:+}"
                for before, after in zip(*laps, strict=True)
            ]
            rows.append([route, name, *cells])
    return rows


if __name__ == "__main__":
    print_table(
        "Memory, and the change in memory, threads and descriptors over a second lap",
        ["Route", "Work", "Client", "Server", "Executor"],
        measure(SAME_HOST) + measure(TCP),
    )
