"""How planning grows with a graph, what it costs other clients, and what a call costs a caller."""

import asyncio
import gc
import itertools
import statistics
import tempfile
import threading
import time
from functools import partial
from typing import Any

import numpy as np

import deviced
from deviced.common.limits import MAX_FUSION_ANALYSES
from deviced_server.backends.host.discovery import discover
from deviced_server.fusion.cost import CostModel
from deviced_server.fusion.planner import plan
from deviced_server.fusion.simplify import simplify
from functions import gelu, layer_norm, softmax
from servers import SAME_HOST, TCP, server_for
from timing import Workload, done, print_table, seconds_each

SIZES = (200, 2_000, 20_000)
ROWS, WIDTH = deviced.Spec((256, 512), "float32"), deviced.Spec(512, "float32")


def transformer(x: Any, gain: Any, weights: Any, turn: int) -> Any:
    y = layer_norm(np, x, gain, gain)
    y = softmax(np, y @ y.T / 8) @ y
    return x + gelu(np, y @ weights, gain)


def chain(x: Any, gain: Any, weights: Any, turn: int) -> Any:
    return np.maximum(x * (1 + turn / 7) + gain, turn) - x


def graph_of(block: Any, instructions: int) -> deviced.Graph:
    def repeated(x: Any, *others: Any, blocks: int) -> Any:
        for turn in range(blocks):
            x = block(x, *others, turn)
        return x

    trace = partial(deviced.trace, repeated, ROWS, WIDTH, deviced.Spec((512, 512), "float32"))
    return trace(blocks=round(instructions / (len(trace(blocks=1).instructions) - 3)))


def print_planning() -> None:
    """In this process, as only here can the analysis cache be turned off."""
    model, rows = CostModel(discover(1, 0).devices[0].description), []
    for block, size in itertools.product((transformer, chain), SIZES):
        graph, times = graph_of(block, size), []
        gc.disable()  # As in the process that compiles large graphs.
        for capacity in (MAX_FUSION_ANALYSES, 0):
            began = time.perf_counter()
            planned = plan(simplify(graph, model), model, capacity)
            times.append(time.perf_counter() - began)
        gc.enable()
        count, (cached, uncached) = len(graph.instructions), times
        figures = f"{1e3 * cached:,.0f}", f"{1e6 * cached / count:.0f}", f"{1e3 * uncached:,.0f}"
        rows.append([block.__name__, f"{count:,}", f"{len(planned.kernels):,}", *figures])
    header = ["graph", "instructions", "kernels", "ms", "µs each", "ms without the cache"]
    print_table("Planning", header, rows)


def print_building() -> None:
    """A second client makes round trips all the while."""
    rows = {size: [f"{size:,}"] for size in SIZES}
    with tempfile.TemporaryDirectory() as state:
        for expected in ("miss", "disk"):
            with deviced.local_server(state_dir=state) as at, deviced.connect(at) as client:
                executor = client.get_or_create_executor("cpu:0")
                began = time.perf_counter()
                executor.get_or_create_primitive(deviced.trace(np.exp, WIDTH))
                print(f"First graph ({expected}): {1e3 * (time.perf_counter() - began):.0f} ms")
                for size, row in rows.items():
                    graph = graph_of(transformer, size)
                    assert graph.key
                    seconds, trips = beside_round_trips(
                        at, partial(build, executor, graph, expected)
                    )
                    row += [
                        f"{1e3 * seconds:,.0f}",
                        f"{1e3 * statistics.median(trips):.1f}, {1e3 * max(trips):.1f}",
                    ]
    others = "another's round trip: median, worst"
    header = ["instructions", "compiled", others, "from the disk", others]
    print_table("Building a transformer's graph, ms", header, list(rows.values()))


def build(executor: deviced.Executor, graph: deviced.Graph, expected: str) -> None:
    assert executor.get_or_create_primitive(graph).cache_status == expected


def beside_round_trips(address: str, work: Any) -> tuple[float, list[float]]:
    trips, finished = [], threading.Event()
    with deviced.connect(address) as other:
        stream = other.get_or_create_executor("cpu:0").create_stream()
        x = stream.upload(np.ones(256, "float32"))

        def keep_asking() -> None:
            while not trips or not finished.wait(0.002):
                began = time.perf_counter()
                stream.download(stream.run("add", x, x))
                trips.append(time.perf_counter() - began)

        (asking := threading.Thread(target=keep_asking)).start()
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
        finished.set()
        asking.join()
    return seconds, trips


async def calls(route: str, connect: Any) -> list[str]:
    with server_for(route) as arguments:
        client = await done(connect(**arguments))
        executor = await done(client.get_or_create_executor("cpu:0"))
        stream, function = executor.create_stream(), partial(softmax, np)
        x = stream.upload(np.ones((16, 256), "float32"))
        primitive = await done(executor.get_or_create_primitive(deviced.trace(function, x)))

        async def round_trips(call: Any, count: int) -> None:
            for _ in range(count):
                result = await done(stream.download(call(x)))
            assert result[0, 0] == 1 / 256

        ways = [partial(stream.run, primitive), partial(stream.run, function), function]
        times = await seconds_each(
            {n: Workload(partial(round_trips, x), 200) for n, x in enumerate(ways)}
        )
        await done(client.close())
    return [f"{1e6 * each:.0f}" for each in times.values()]


async def print_calls() -> None:
    clients = {"blocking": deviced.connect, "asyncio": deviced.aio.connect}
    rows = [
        [route, name, *await calls(route, connect)]
        for route in (SAME_HOST, TCP)
        for name, connect in clients.items()
    ]
    header = ["route", "client", "held primitive", "traced at each call", "op by op"]
    print_table("A 16 x 256 softmax and its result, µs", header, rows)


if __name__ == "__main__":
    print_planning()
    print_building()
    asyncio.run(print_calls())
