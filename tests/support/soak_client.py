"""One of the soak's clients. It prints a line for each request: "ok", or the error that failed it.

A wrong result, a hang or an error that no fault explains ends it with a traceback.
"""

import asyncio
import inspect
import random
import sys

import numpy as np

import deviced

address, model_file, seed = sys.argv[1], sys.argv[2], int(sys.argv[3])
rng = random.Random(seed)
WEIGHTS = np.arange(12, dtype="float32").reshape(4, 3)
HANG_SECONDS = 90
EXPLAINED = (deviced.StateLost, deviced.Unavailable, deviced.Cancelled)


async def done(outcome):
    return await outcome if inspect.isawaitable(outcome) else outcome


async def chain(executor, stream, model):
    total, steps = stream.upload(np.zeros(64, "int64")), [rng.randrange(99) for _ in range(300)]
    for step in steps:
        total = stream.run("add", total, step)
    return total, np.full(64, sum(steps))


async def transfer(executor, stream, model):
    x = np.arange(rng.randrange(100_000, 600_000)) + rng.randrange(99)
    return stream.run("negative", x), -x


async def fused(executor, stream, model):
    x, k = np.arange(8.0 * rng.randrange(1, 9)).reshape(8, -1), rng.randrange(99)
    return stream.run(lambda a, b: (a * b + 1).sum(axis=0), x, k), (x * k + 1).sum(axis=0)


async def shared(executor, stream, model):
    name = rng.randrange(4)
    weights = await done(
        executor.container("soak").get_or_create(str(name), lambda: WEIGHTS + name)
    )
    return stream.run("multiply", weights, 2), (WEIGHTS + name) * 2


async def infer(executor, stream, model):
    x = np.full((rng.randrange(1, 9), 4), rng.randrange(99), "float32")
    return stream.run("add", stream.run(model, x)["y"], 1), x @ WEIGHTS + 1


async def request(executor, model, is_async):
    async def work(stream):
        job = rng.choice([chain, transfer, fused, shared, infer])
        result, expected = await job(executor, stream, model)
        np.testing.assert_array_equal(await done(stream.download(result)), expected, strict=True)

    if is_async:
        async with executor.create_stream() as stream:
            await work(stream)
    else:
        with executor.create_stream() as stream:
            await work(stream)


async def main():
    is_async, client, model = seed % 4 >= 2, None, None
    connect = deviced.aio.connect if is_async else deviced.connect
    while True:
        try:
            with deviced.timeout(HANG_SECONDS):
                if model is None:
                    client = client or await done(
                        connect(address, name="soak", wait=30, lease_timeout=5)
                    )
                    executor = await done(client.get_or_create_executor("cpu:0"))
                    model = await done(
                        executor.get_or_create_primitive(deviced.OnnxModel(model_file))
                    )
                await request(executor, model, is_async)
            print("ok", flush=True)
        except EXPLAINED as error:
            print(type(error).__name__, flush=True)
        except deviced.InvalidArgument as error:
            if error.reason != "WRONG_BYTE_COUNT":  # A cut upload can look like a short one.
                raise
            print("cut upload", flush=True)
        await asyncio.sleep(rng.random() * 0.1)


asyncio.run(main())
