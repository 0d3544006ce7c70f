"""Each feature through each interface, at odd sizes: small, large, and ten times that."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from huggingface_hub import hf_hub_download

import deviced
from deviced.common.sizes import format_size
from deviced.session.endpoint import Stubs
from deviced.v1 import (
    array_pb2,
    array_pb2_grpc,
    container_pb2,
    device_pb2,
    fusion_pb2,
    lease_pb2,
    model_pb2,
    model_pb2_grpc,
    queue_pb2,
    stream_pb2,
)
from functions import softmax as softmax_in
from timing import Workload, done, print_table, seconds_each

INTERFACES = ["blocking", "asyncio", "stubs", "CLI"]
OUTPUT = "last_hidden_state"
Row = tuple[str, dict[str, Callable[[], Any]]]  # A title, and the work for each interface.

softmax = partial(softmax_in, np)


def layers(x, count):
    for _ in range(count):
        x = softmax(x @ x)
    return x


class Bench:
    def __init__(self, clients: list, executors: list, clusters: list, folder: Path) -> None:
        self.sides = list(zip(clients, executors, clusters, strict=True))
        self.client, self.executor, self.folder = clients[0], executors[0], folder
        self.channel = grpc.insecure_channel(
            self.client.address, [("grpc.max_receive_message_length", -1)]
        )
        self.stubs = Stubs(self.channel)
        wanted = lease_pb2.CreateLeaseRequest(timeout_seconds=3600)
        self.lease_id = self.stubs.leases.CreateLease(wanted).lease_id
        self.scope = lease_pb2.Scope(lease_id=self.lease_id, executor_id=self.executor.id)
        self.stubs.streams.CreateStream(stream_pb2.CreateStreamRequest(scope=self.scope, stream=1))

    def both(self, work: Callable[..., Any]) -> dict[str, Callable[[], Any]]:
        """`work` takes a client, its executor and a cluster."""
        return {
            name: partial(work, *side) for name, side in zip(INTERFACES, self.sides, strict=False)
        }

    def cli(self, *words: object, writes: Path | None = None) -> Callable[[], None]:
        def run() -> None:
            command = [Path(sys.executable).with_name("deviced"), *map(str, words)]
            subprocess.run(
                [*command, "--address", self.client.address], check=True, stdout=subprocess.DEVNULL
            )
            if writes:
                writes.unlink()

        return run

    def enqueue(self, **batch: Any) -> None:
        batch["executor_id"] = self.executor.id
        self.stubs.queue.Enqueue(queue_pb2.EnqueueRequest(lease_id=self.lease_id, batch=batch))

    def bind(self, name: str, handle: int) -> None:
        request = container_pb2.GetResourceRequest(scope=self.scope, name=name, handle=handle)
        self.stubs.containers.GetResource(request)


def devices_and_streams(bench: Bench) -> Iterator[Row]:
    lookup = partial(bench.stubs.devices.LookupDevice, device_pb2.LookupDeviceRequest(name="cpu:0"))
    ways = bench.both(lambda client, *_: client.lookup_device("cpu:0"))
    yield "look up a device", ways | {"stubs": lookup, "CLI": bench.cli("lookup", "cpu:0")}

    async def borrow(client, executor, cluster):
        (stream := executor.create_stream()).return_sub_stream(
            await done(stream.create_sub_stream())
        )

    def by_stubs():
        loan = {"scope": bench.scope, "stream": 1, "sub_stream": 2}
        bench.stubs.streams.CreateSubStream(stream_pb2.CreateSubStreamRequest(**loan))
        bench.stubs.streams.ReturnSubStream(stream_pb2.ReturnSubStreamRequest(**loan))

    yield "borrow and return a sub-stream", bench.both(borrow) | {"stubs": by_stubs}


def arrays(bench: Bench, count: int) -> Iterator[Row]:
    values, file = np.arange(count, dtype="float32"), bench.folder / "x.npy"
    np.save(file, values)
    service, size = array_pb2_grpc.ArrayServiceStub(bench.channel), format_size(values.nbytes)

    def put():
        spec, data = deviced.Spec(count, "float32").to_proto(), values.data.cast("B")
        bench.enqueue(
            commands=[{"stream": 1, "upload": {"array": 3, "spec": spec, "chunked": True}}]
        )
        parts = (bytes(data[at : at + (2 << 20)]) for at in range(0, len(data), 2 << 20))
        service.Upload(array_pb2.UploadRequest(scope=bench.scope, array=3, data=x) for x in parts)
        request = container_pb2.PutResourcesRequest(
            scope=bench.scope, resources={"x": 3}, replace=True
        )
        bench.stubs.containers.PutResources(request)
        bench.enqueue(frees=[3])

    ways = bench.both(lambda _, executor, __: executor.container().update({"x": values}))
    yield (
        f"store {size}",
        ways | {"stubs": put, "CLI": bench.cli("containers", "put", "", "x", file)},
    )

    async def fetch(client, executor, cluster):
        array = await done(executor.container().get("x"))
        assert (await done(executor.create_stream().download(array)))[-1] == values[-1]

    def get():
        bench.bind("x", 3)
        responses = service.Download(array_pb2.DownloadRequest(scope=bench.scope, array=3))
        assert len(b"".join(each.data for each in responses)) == values.nbytes
        bench.enqueue(frees=[3])

    by_cli = bench.cli("containers", "get", "", "x", out := bench.folder / "y.npy", writes=out)
    yield f"fetch {size}", bench.both(fetch) | {"stubs": get, "CLI": by_cli}
    yield f"view {size}", bench.both(lambda _, executor, __: executor.container().view("x"))

    async def copy(client, executor, cluster):
        stream = (await done(cluster.get_or_create_executor("/task:1/cpu:0"))).create_stream()
        stream.copy_from(await done(executor.container().get("x")))
        await done(stream.sync())

    yield f"copy {size} to another server", bench.both(copy)


def functions(bench: Bench, rows: int) -> Iterator[Row]:
    bench.executor.container().update({"x": (x := np.ones((rows, 1013), "float32"))})

    async def fused(client, executor, cluster):
        (stream := executor.create_stream()).run(softmax, await done(executor.container().get("x")))
        await done(stream.sync())

    def by_stubs(graph=deviced.trace(softmax, x).proto):  # noqa: B008
        bench.bind("x", 3)
        run = {"stream": 1, "run": {"inputs": [3], "outputs": [4]}}
        bench.enqueue(
            primitives=[{"primitive_descriptor": graph}],
            commands=[run],
            query={"sync": 1},
            frees=[3, 4],
        )

    yield f"softmax of a stored {rows:,} x 1,013", bench.both(fused) | {"stubs": by_stubs}


def plans(bench: Bench, count: int) -> Iterator[Row]:
    graph = deviced.trace(partial(layers, count=count), deviced.Spec((37, 37), "float32"))
    digest = (
        bench.executor.get_or_create_primitive(graph)
        and bench.client.primitive_cache.entries()[-1].digest
    )
    request = fusion_pb2.ExplainRequest(scope=bench.scope, graph=graph.proto.graph)
    ways = bench.both(lambda _, executor, __: executor.explain(graph, measure=False))
    ways |= {
        "stubs": partial(bench.stubs.fusion.Explain, request),
        "CLI": bench.cli("explain", digest, "--no-measure"),
    }
    yield f"explain {len(graph.instructions):,} instructions", ways


def models(bench: Bench, shape: tuple[int, int]) -> Iterator[Row]:
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = bench.executor.get_or_create_primitive(deviced.OnnxModel(file))
    bench.executor.container().update({"model": model})
    np.save(ones := bench.folder / "ones.npy", ids := np.ones(shape, "int64"))

    async def encode(client, executor, cluster):
        stream, found = executor.create_stream(), await done(executor.container().get("model"))
        await done(stream.download(stream.run(found, dict.fromkeys(model.inputs, ids))[OUTPUT]))

    tensor = model_pb2.Tensor(spec=deviced.Spec(shape, "int64").to_proto(), data=ids.tobytes())
    request = model_pb2.RunRequest(
        device="cpu:0", name="model", inputs=dict.fromkeys(model.inputs, tensor)
    )
    by_stubs = partial(model_pb2_grpc.ModelServiceStub(bench.channel).Run, request)
    by_cli = bench.cli("run", file, *(f"--input={name}={ones}" for name in model.inputs))
    yield (
        f"a model on {shape[0]} x {shape[1]} tokens",
        bench.both(encode) | {"stubs": by_stubs, "CLI": by_cli},
    )


def listings(bench: Bench, count: int) -> Iterator[Row]:
    one = bench.executor.create_stream().upload([1])
    bench.executor.container("many").update(dict.fromkeys(map(str, range(count)), one))
    ways = bench.both(lambda _, executor, __: executor.container("many").keys())
    yield f"list {count:,} resources", ways | {"CLI": bench.cli("containers", "show", "many")}
    wanted = lease_pb2.CreateLeaseRequest(timeout_seconds=3600)
    leases = [bench.stubs.leases.CreateLease(wanted).lease_id for _ in range(count // 10)]
    ways = bench.both(lambda client, *_: client.list_clients())
    by_stubs = partial(bench.stubs.leases.ListClients, lease_pb2.ListClientsRequest())
    yield f"list {len(leases):,} clients", ways | {"stubs": by_stubs, "CLI": bench.cli("clients")}
    for each in leases:
        bench.stubs.leases.CloseLease(lease_pb2.CloseLeaseRequest(lease_id=each))


def healing(bench: Bench) -> Iterator[Row]:
    async def kill_and_use(client, executor, cluster):
        stream = (await done(client.get_or_create_executor("cpu:0"))).create_stream()
        os.kill(executor.pid, signal.SIGKILL)
        with contextlib.suppress(deviced.DeviceLost):
            await done(stream.sync())
        assert await done(executor.container().keys()) == []

    yield "heal after an executor is killed", bench.both(kill_and_use)


def rows_of(bench: Bench) -> Iterator[Row]:
    yield from devices_and_streams(bench)
    for feature, sizes in (
        (arrays, [773, 7_700_003, 77_000_003]),
        (functions, [7, 3001, 30_011]),
        (plans, [1, 33, 333]),
        (models, [(1, 17), (7, 129), (70, 129)]),
        (listings, [997, 9973]),
    ):
        for size in sizes:
            yield from feature(bench, size)
    yield from healing(bench)


async def main() -> None:
    async def repeat(work: Callable[[], Any], count: int) -> None:
        for _ in range(count):
            await done(work())

    async with contextlib.AsyncExitStack() as stack:
        enter, table = stack.enter_context, []
        spec = {
            "w": [enter(deviced.local_server(job="w", task=n, log_level="error")) for n in range(2)]
        }
        clusters = [
            enter(deviced.connect_cluster(spec)),
            await stack.enter_async_context(deviced.aio.connect_cluster(spec)),
        ]
        clients = [await done(each.client("/task:0")) for each in clusters]
        executors = [await done(each.get_or_create_executor("cpu:0")) for each in clients]
        bench = Bench(clients, executors, clusters, Path(enter(tempfile.TemporaryDirectory())))
        for title, ways in rows_of(bench):
            seconds = {}
            for name, work in ways.items():
                once = (await seconds_each({name: Workload(partial(repeat, work), 1)}, 1))[name]
                seconds |= await seconds_each(
                    {name: Workload(partial(repeat, work), int(0.02 / once) + 1)}, 3
                )
            cells = (seconds.get(each, 0) * 1e3 for each in INTERFACES)
            table.append(
                [title, *(f"{x:,.0f}" if x >= 100 else f"{x:.3g}" if x else "" for x in cells)]
            )
    print_table("Each feature through each interface, ms", ["Work", *INTERFACES], table)


if __name__ == "__main__":
    asyncio.run(main())
