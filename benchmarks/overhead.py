"""What a call costs, beside a bare grpc.aio echo in the same run."""

import asyncio
import contextlib
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np

import deviced
import echo
from servers import SAME_HOST, TCP, server_for
from timing import Workload, print_table, seconds_each

ONES = np.ones(256, np.float32)
QUEUED = 20_000
CALLS = 500
IN_FLIGHT = 32

# The work, the echo that it is held against, and the target for its time over that echo's.
TARGETS = [
    ("queued small op", f"unary echo, {IN_FLIGHT} in flight", 1 / 20),
    ("op and its result", "bidirectional echo", 2.2),
    ("LookupDevice", "unary echo", 1.3),
    ("executor cache hit", "unary echo", 1.3),
    ("primitive cache hit", "unary echo", 1.3),
]
TCP_ROUND_TRIP_TARGET = 1.9


@contextlib.contextmanager
def echo_server(address: str) -> Iterator[str]:
    command = [sys.executable, Path(__file__).with_name("echo.py"), address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield server.stdout.readline().decode().strip()


def repeated(call: Callable[[], bool]) -> Workload:
    def run(count: int) -> None:
        for _ in range(count):
            assert call()

    return Workload(run, CALLS)


def awaited(call: Callable[[], Awaitable[Any]], check: Callable[[Any], bool]) -> Workload:
    async def run(count: int) -> None:
        for _ in range(count):
            assert check(await call())

    return Workload(run, CALLS)


def echo_workloads(channel: grpc.aio.Channel) -> dict[str, Workload]:
    unary, call = channel.unary_unary(echo.UNARY), channel.stream_stream(echo.BIDIRECTIONAL)()
    message = bytes(64)

    async def there_and_back() -> bytes:
        await call.write(message)
        return await call.read()

    one_by_one = awaited(lambda: unary(message), message.__eq__)

    async def pipelined(count: int) -> None:
        await asyncio.gather(*(one_by_one.run(count // IN_FLIGHT) for _ in range(IN_FLIGHT)))

    return {
        "unary echo": one_by_one,
        f"unary echo, {IN_FLIGHT} in flight": Workload(pipelined, 20 * IN_FLIGHT),
        "bidirectional echo": awaited(there_and_back, message.__eq__),
    }


def blocking_workloads(client: deviced.Client) -> dict[str, Workload]:
    executor = client.get_or_create_executor("cpu:0")
    stream = executor.create_stream()
    x, add = stream.upload(ONES), deviced.Op("add", ONES, ONES)
    executor.get_or_create_primitive(add)

    def queued(count: int) -> None:
        total = x
        for _ in range(count):
            total = stream.run("add", total, x)
        assert (stream.download(total) == count + 1).all()

    return {
        "queued small op": Workload(queued, QUEUED),
        "op and its result": repeated(lambda: stream.download(stream.run("add", x, x))[-1] == 2),
        "LookupDevice": repeated(lambda: client.lookup_device("cpu:0").device_type == "CPU"),
        "executor cache hit": repeated(lambda: client.get_or_create_executor("cpu:0") is executor),
        "primitive cache hit": repeated(
            lambda: executor.get_or_create_primitive(add).cache_status == "hit"
        ),
    }


async def asyncio_workloads(client: deviced.aio.Client) -> dict[str, Workload]:
    executor = await client.get_or_create_executor("cpu:0")
    stream = executor.create_stream()
    x, add = stream.upload(ONES), deviced.Op("add", ONES, ONES)

    async def queued(count: int) -> None:
        total = x
        for _ in range(count):
            total = stream.run("add", total, x)
            await stream.drain()
        assert (await stream.download(total) == count + 1).all()

    return {
        "queued small op": Workload(queued, QUEUED),
        "op and its result": awaited(
            lambda: stream.download(stream.run("add", x, x)), lambda sums: sums[-1] == 2
        ),
        "LookupDevice": awaited(
            lambda: client.lookup_device("cpu:0"), lambda found: found.device_type == "CPU"
        ),
        "executor cache hit": awaited(
            lambda: client.get_or_create_executor("cpu:0"), lambda found: found is executor
        ),
        "primitive cache hit": awaited(
            lambda: executor.get_or_create_primitive(add), lambda found: found.cache_status == "hit"
        ),
    }


async def measure(route: str) -> None:
    async with contextlib.AsyncExitStack() as stack:
        arguments = stack.enter_context(server_for(route))
        beside = "127.0.0.1:0" if route == TCP else f"{arguments['address']}.echo"
        echo_address = stack.enter_context(echo_server(beside))
        channel = await stack.enter_async_context(grpc.aio.insecure_channel(echo_address))
        blocking = stack.enter_context(deviced.connect(**arguments))
        awaiting = await stack.enter_async_context(deviced.aio.connect(**arguments))
        clients = {
            "blocking": blocking_workloads(blocking),
            "asyncio": await asyncio_workloads(awaiting),
        }
        workloads = echo_workloads(channel)
        workloads |= {f"{c} {name}": w for c, each in clients.items() for name, w in each.items()}
        seconds = await seconds_each(workloads)

    rows = []
    for work, floor, target in TARGETS:
        target = TCP_ROUND_TRIP_TARGET if (route, floor) == (TCP, "bidirectional echo") else target
        row = [work, f"{floor}: {seconds[floor] * 1e6:.0f} µs"]
        for client in clients:
            ours = seconds[f"{client} {work}"]
            ratio = ours / seconds[floor]
            shown = f"{1 / ratio:.0f}x the rate" if target < 1 else f"{ratio:.2f}x"
            missed = "" if ratio <= target else ", MISSED"
            row.append(f"{ours * 1e6:.{int(target < 1)}f} µs, {shown}{missed}")
        rows.append([*row, f"{1 / target:.0f}x or more" if target < 1 else f"{target}x or less"])
    print_table(f"Calls, {route}", ["Work", "Floor", "Blocking", "asyncio", "Target"], rows)


async def main() -> None:
    for route in (SAME_HOST, TCP):
        await measure(route)


if __name__ == "__main__":
    asyncio.run(main())
