"""Uploads and downloads of every size, type and layout, by every route and interface."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
import numpy as np

import deviced
from deviced.v1 import (
    array_pb2,
    array_pb2_grpc,
    lease_pb2,
    lease_pb2_grpc,
    queue_pb2,
    queue_pb2_grpc,
)
from servers import SAME_HOST, TCP, TLS, server_for
from timing import Workload, done, print_table, seconds_each

RANDOM = np.random.default_rng(0)
SIZES = [4, 100_003, 700_001, 3_000_017, 50_000_017, 2 << 30]
DTYPES = [name.removeprefix("DATA_TYPE_").lower() for name in array_pb2.DataType.keys()[1:]]
SHAPE = (1531, 7, 613)
STUB_CHUNK_BYTES = 2 << 20


@contextlib.asynccontextmanager
async def streams_to(arguments: dict[str, Any]) -> AsyncIterator[list[Any]]:
    with deviced.connect(**arguments) as blocking:
        async with deviced.aio.connect(**arguments) as awaiting:
            executors = [
                await done(c.get_or_create_executor("cpu:0")) for c in (blocking, awaiting)
            ]
            yield [each.create_stream() for each in executors]


async def up_and_down(stream: Any, host: np.ndarray) -> tuple[float, float]:
    """Returns the seconds that each takes."""
    array = stream.upload(host)

    async def up(count: int) -> None:
        nonlocal array
        for _ in range(count):
            array = stream.upload(host)
            await done(stream.sync())

    async def down(count: int) -> None:
        for _ in range(count):
            await done(stream.download(array))

    count = min(max((64 << 20) // host.nbytes, 1), 100)
    rounds = 3 if host.nbytes > 1 << 30 else 5
    seconds = await seconds_each({"up": Workload(up, count), "down": Workload(down, count)}, rounds)
    assert np.array_equal(await done(stream.download(array)), host)
    return seconds["up"], seconds["down"]


def cell(nbytes: int, seconds: tuple[float, float]) -> str:
    if nbytes < 1 << 20:
        return "{:.0f} / {:.0f} µs".format(*(each * 1e6 for each in seconds))
    return "{:.1f} / {:.1f} GB/s".format(*(nbytes / each / 1e9 for each in seconds))


async def by_size() -> None:
    rows, header = [[f"{size:,}"] for size in SIZES], ["Bytes"]
    for route in (SAME_HOST, TCP, TLS):
        header += [f"{route}, blocking", f"{route}, asyncio"]
        with server_for(route) as arguments:
            async with streams_to(arguments) as streams:
                for row, size in zip(rows, SIZES, strict=True):
                    host = np.resize(RANDOM.integers(0, 256, min(size, 1_000_003), np.uint8), size)
                    row += [cell(size, await up_and_down(each, host)) for each in streams]
    print_table("Upload and sync / download, by size", header, rows)


async def by_type_and_layout() -> None:
    values = RANDOM.integers(0, 100, SHAPE)
    arrays = {name: values.astype(deviced.Spec((), name).dtype) for name in DTYPES}
    floats = arrays["float32"]
    layouts = {
        "float32, Fortran order": np.asfortranarray(floats),
        "float32, every other column": floats[..., ::2],
        "float32, big-endian": floats.astype(">f4"),
    }
    rows = [[f"each of the {len(DTYPES)} types, slowest"], *([name] for name in layouts)]
    for route in (SAME_HOST, TCP):
        with server_for(route) as arguments:
            async with streams_to(arguments) as (stream, _):
                per_byte = [
                    np.divide(await up_and_down(stream, x), x.nbytes) for x in arrays.values()
                ]
                rows[0].append(cell(1 << 30, np.max(per_byte, axis=0) * (1 << 30)))
                for row, host in zip(rows[1:], layouts.values(), strict=True):
                    row.append(cell(host.nbytes, await up_and_down(stream, host)))
    print_table(
        f"Upload and sync / download of shape {SHAPE}, blocking", ["Array", SAME_HOST, TCP], rows
    )


async def with_stubs() -> None:
    """As examples/stubs_only.py does it: one unary call at a time."""
    ones, bulk = np.ones(256, np.float32), RANDOM.bytes(50_000_017)
    with (
        server_for(SAME_HOST) as arguments,
        deviced.connect(**arguments) as client,
        grpc.insecure_channel(arguments["address"]) as channel,
    ):
        lease = lease_pb2_grpc.LeaseServiceStub(channel).CreateLease(lease_pb2.CreateLeaseRequest())
        scope = {
            "lease_id": lease.lease_id,
            "executor_id": client.get_or_create_executor("cpu:0").id,
        }
        queue, arrays = (
            queue_pb2_grpc.QueueServiceStub(channel),
            array_pb2_grpc.ArrayServiceStub(channel),
        )
        add = [{"primitive_descriptor": deviced.Op("add", ones, ones).proto}]

        def enqueue(**batch: Any) -> queue_pb2.Answer:
            batch["executor_id"] = scope["executor_id"]
            return queue.Enqueue(
                queue_pb2.EnqueueRequest(lease_id=lease.lease_id, batch=batch)
            ).answer

        def adding(per_batch: int) -> Workload:
            results = range(10, 10 + per_batch)

            def run(count: int) -> None:
                for _ in range(count // per_batch):
                    commands = [
                        {"stream": 1, "run": {"inputs": [2, 2], "outputs": [n]}} for n in results
                    ]
                    query = {"read": {"array": results[-1]}}
                    answer = enqueue(primitives=add, commands=commands, query=query, frees=results)
                    assert answer.data == (ones + ones).tobytes()

            return Workload(run, max(300, 5 * per_batch))

        def up(_: int) -> None:
            enqueue(frees=[3])
            spec = deviced.Spec(len(bulk), "uint8").to_proto()
            enqueue(commands=[{"stream": 1, "upload": {"array": 3, "spec": spec, "chunked": True}}])
            arrays.Upload(
                array_pb2.UploadRequest(scope=scope, array=3, data=bulk[at : at + STUB_CHUNK_BYTES])
                for at in range(0, len(bulk), STUB_CHUNK_BYTES)
            )

        def down(_: int) -> None:
            responses = arrays.Download(array_pb2.DownloadRequest(scope=scope, array=3))
            assert b"".join(each.data for each in responses) == bulk

        upload = {"array": 2, "spec": deviced.Spec(256, "f4").to_proto(), "data": ones.tobytes()}
        enqueue(commands=[{"stream": 1, "create": {}}, {"stream": 1, "upload": upload}])
        workloads = {
            "one": adding(1),
            "many": adding(1000),
            "up": Workload(up, 1),
            "down": Workload(down, 1),
        }
        seconds = await seconds_each(workloads)
    rows = [
        ["one op and its result", f"{seconds['one'] * 1e6:.0f} µs"],
        ["ops in batches of 1,000", f"{1 / seconds['many']:,.0f} a second"],
        [f"{len(bulk):,} bytes up / down", cell(len(bulk), (seconds["up"], seconds["down"]))],
    ]
    print_table("The generated stubs alone, on a Unix socket", ["Work", "Figure"], rows)


async def main() -> None:
    await by_size()
    await by_type_and_layout()
    await with_stubs()


if __name__ == "__main__":
    asyncio.run(main())
