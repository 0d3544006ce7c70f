"""Generated malformed requests, to every method of a server that has little memory."""

import asyncio
import collections
import contextlib
import random
import resource

import grpc
import psutil
import pytest

import deviced
from support.raw import METHODS, Raw, multicallable, request, upload
from support.scrambling import mutated, scramble

CAP_BYTES = 1 << 30
# Given our own ids, these would do as they are asked.
DESTRUCTIVE = ("CloseExecutor", "CloseLease")


@pytest.mark.timeout(1800)
async def test_no_request_ends_in_an_internal_error_or_kills_an_executor(request_count, capfd):
    rng, codes = random.Random(0), collections.Counter()
    names = [*METHODS, *["Enqueue", "GetOrCreatePrimitive"] * 20]
    names.remove("GetDeviceState")  # Each good one starts a process, so it comes seldom.

    async def send(raw, name):
        scramble(message := request(name), rng, {} if name in DESTRUCTIVE else raw.scope)
        if name in ("DrainDevice", "EvictClient"):
            message.MergeFrom(
                request(name, **{"device": "gpu:0"} if "Drain" in name else {"client_id": 2**40})
            )
        encoded = message.SerializeToString()
        if rng.random() < 0.3 and name not in ("DrainDevice", "EvictClient"):
            encoded = mutated(encoded, rng)
        sent = iter([encoded]) if METHODS[name].client_streaming else encoded
        call = multicallable(raw.channel, name, encoded=True)(sent, timeout=0.2)
        if METHODS[name].server_streaming:
            with contextlib.suppress(grpc.RpcError):
                await call.read()
                call.cancel()
        codes[code := (await call.code()).name] += 1
        assert code not in ("UNKNOWN", "INTERNAL"), (name, encoded, await call.details())

    async def one_lease(channel):
        raw = await Raw.open(channel)
        await raw.enqueue(upload(1, 2, [1, 2]))
        for name in [*rng.choices(names, k=49), "GetDeviceState" if rng.random() < 0.05 else "Run"]:
            await send(raw, name)
        await raw.close()

    with deviced.local_server(host_memory="256MiB") as address, deviced.connect(address) as client:
        executor = client.get_or_create_executor("cpu:0")
        kept, pid = executor.create_stream().upload([1, 2]), executor.pid
        for each in (client.server_info().pid, pid):
            psutil.Process(each).rlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        async with grpc.aio.insecure_channel(address) as channel:
            for _ in range(request_count // 1000):
                await asyncio.gather(*(one_lease(channel) for _ in range(20)))
        assert (client.get_executor("cpu:0").pid, executor.create_stream().download(kept)[1]) == (
            pid,
            2,
        )
    assert "traceback" not in capfd.readouterr().err.lower()
    with capfd.disabled():
        print(f"\n{codes.total():,} requests: {dict(codes.most_common())}")
    assert codes.keys() >= {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS"}


@pytest.fixture(name="request_count")
def _request_count(pytestconfig):
    return 100_000 if pytestconfig.getoption("--thorough") else 10_000
