"""How a server behaves when it is busy: its control calls, and its fairness to many clients."""

import asyncio
import multiprocessing
import time
from typing import Any

import numpy as np

import deviced
from servers import SAME_HOST, TCP, server_for
from timing import done, print_table

SECONDS = 6
CLIENTS = 64
P99_TARGETS = {SAME_HOST: 12, TCP: 15}
CONNECTS = {"blocking": deviced.connect, "asyncio": deviced.aio.connect}

# Workers fork from a helper that has loaded the client and has not used gRPC.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["deviced.public", "deviced.aio", "__main__"])


def saturate(arguments: dict[str, Any], started: Any, stop: Any) -> None:
    with deviced.connect(**arguments) as client:
        executor = client.get_or_create_executor("cpu:0")
        streams = [
            executor.create_stream() for _ in range(2 * executor.device.description.core_count)
        ]
        x, events = streams[0].run("ones", shape=(1024, 1024), dtype="float32"), []
        started.wait()
        while not stop.is_set():
            for stream in streams:
                stream.run("tanh", stream.run("matmul", x, x))
            events.append(streams[-1].record())
            if len(events) > 3:
                events.pop(0).sync()


def upload(arguments: dict[str, Any], started: Any, stop: Any) -> None:
    with deviced.connect(**arguments) as client:
        stream = client.get_or_create_executor("cpu:0").create_stream()
        gibibyte = np.ones(1 << 30, np.uint8)
        for _ in range(2):  # Memory that the machine has never touched is much slower.
            stream.upload(gibibyte)
            stream.sync()
        started.wait()
        while not stop.is_set():
            stream.upload(gibibyte)
            stream.sync()


async def lookup_seconds(arguments: dict[str, Any], seconds: float) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {}
    for interface, connect in CONNECTS.items():
        client, end = await done(connect(**arguments)), time.monotonic() + seconds
        while time.monotonic() < end:
            start = time.perf_counter()
            device = await done(client.lookup_device("cpu:0"))
            samples.setdefault(interface, []).append(time.perf_counter() - start)
            assert device.device_type == "CPU"
        await done(client.close())
    return samples


async def responsiveness(route: str) -> list[str]:
    with server_for(route) as arguments:
        idle = await lookup_seconds(arguments, 1)
        started, stop = processes.Barrier(3), processes.Event()
        load = [
            processes.Process(target=f, args=(arguments, started, stop)) for f in (saturate, upload)
        ]
        for each in load:
            each.start()
        started.wait(300)
        busy = await lookup_seconds(arguments, SECONDS)
        stop.set()
        for each in load:
            each.join()
            assert each.exitcode == 0
    cells = []
    for interface in CONNECTS:
        p99 = np.quantile(busy[interface], 0.99)
        ratio = p99 / np.median(idle[interface])
        cells.append(
            f"{p99 * 1e3:.1f} ms, {ratio:.1f}x{', MISSED' * bool(ratio > P99_TARGETS[route])}"
        )
    return [route, *cells, f"{P99_TARGETS[route]}x"]


def count_up(arguments: dict[str, Any], interface: str, started: Any, results: Any) -> None:
    async def work() -> None:
        client = await done(CONNECTS[interface](**arguments))
        stream = (await done(client.get_or_create_executor("cpu:0"))).create_stream()
        total = ones = stream.upload(np.ones(256, np.float32))
        started.wait()
        start, count = time.monotonic(), 0
        while time.monotonic() < start + SECONDS:
            for _ in range(256):
                total = stream.run("add", total, ones)
            await done(stream.drain())
            count += 256
        assert (await done(stream.download(total)) == count + 1).all()
        results.put((count, start, time.monotonic()))
        await done(client.close())

    asyncio.run(work())


def throughput(arguments: dict[str, Any], interface: str, clients: int) -> tuple[float, float]:
    """Returns the ops a second of all clients, and the slowest one's share of the mean."""
    started, results = processes.Barrier(clients), processes.Queue()
    work = {"target": count_up, "args": (arguments, interface, started, results)}
    workers = [processes.Process(**work) for _ in range(clients)]
    for each in workers:
        each.start()
    counts, starts, ends = np.array([results.get(timeout=300) for _ in workers]).T
    for each in workers:
        each.join()
    rates = counts / (ends - starts)
    return counts.sum() / (ends.max() - starts.min()), rates.min() / rates.mean()


def fairness(route: str, interface: str) -> list[str]:
    with server_for(route) as arguments:
        alone, _ = throughput(arguments, interface, 1)
        together, slowest = throughput(arguments, interface, CLIENTS)
    return [
        route,
        interface,
        f"{alone:,.0f}",
        f"{together:,.0f}, {together / alone:.2f}x{', MISSED' * bool(together < alone)}",
        f"{slowest:.2f}{', MISSED' * bool(slowest < 0.7)}",
    ]


def main() -> None:
    title = "LookupDevice p99 beside saturating ops and 1 GiB uploads, over its idle median"
    rows = [asyncio.run(responsiveness(route)) for route in P99_TARGETS]
    print_table(title, ["Route", "Blocking", "asyncio", "Target"], rows)
    header = ["Route", "Client", "One, ops/s", f"{CLIENTS} (target 1x)", "Slowest over mean (0.7)"]
    rows = [fairness(route, interface) for route in P99_TARGETS for interface in CONNECTS]
    print_table("Many clients", header, rows)


if __name__ == "__main__":
    main()
