"""Real work through each client, small and large, beside the same library in this process."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.fft

import deviced
from timing import Workload, done, print_table, seconds_each

RANDOM = np.random.default_rng(0)


class Case(NamedTuple):
    op: str
    shape: tuple[int, ...]
    operands: int
    in_process: Callable[..., Any]
    count: int


CASES = [
    Case("add", (97, 101), 2, np.add, 2000),
    Case("add", (1021, 1031), 2, np.add, 100),
    Case("add", (4099, 4093), 2, np.add, 5),
    Case("exp", (4099, 4093), 1, np.exp, 5),
    Case("sum", (4099, 4093), 1, np.sum, 10),
    Case("sort", (1021, 1031), 1, np.sort, 10),
    Case("matmul", (97, 97), 2, np.matmul, 1000),
    Case("matmul", (2047, 2047), 2, np.matmul, 3),
    Case("rfft", (2048, 4096), 1, lambda x: scipy.fft.rfft(x, workers=-1), 20),
    Case("fft", (4099, 1000), 1, lambda x: scipy.fft.fft(x, workers=-1), 20),
]


async def time_op(case: Case, streams: dict[str, Any]) -> list[str]:
    host = [RANDOM.random(case.shape, np.float32) for _ in range(case.operands)]
    expected = case.in_process(*host)

    def local(count: int) -> None:
        for _ in range(count):
            case.in_process(*host)

    async def remote(stream: Any) -> Workload:
        arrays = [stream.upload(each) for each in host]
        found = await done(stream.download(stream.run(case.op, *arrays)))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)

        async def run(count: int) -> None:
            for _ in range(count):
                stream.run(case.op, *arrays)
            await done(stream.sync())

        return Workload(run, case.count)

    workloads = {"local": Workload(local, case.count)}
    workloads |= {name: await remote(stream) for name, stream in streams.items()}
    # BLAS's threads spin for a while after a call, and would slow the next contestant.
    seconds = await seconds_each(workloads, rounds=7, pause=0.2 * (case.op == "matmul"))
    local_seconds = seconds.pop("local")
    cells = [f"{each * 1e6:,.0f} µs, {each / local_seconds:.2f}x" for each in seconds.values()]
    return [f"{case.op} {case.shape}", f"{local_seconds * 1e6:,.0f} µs", *cells]


async def main() -> None:
    with deviced.local_server() as address, deviced.connect(address) as blocking:
        async with deviced.aio.connect(address) as awaiting:
            streams = {
                "Blocking": blocking.get_or_create_executor("cpu:0").create_stream(),
                "asyncio": (await awaiting.get_executor("cpu:0")).create_stream(),
            }
            rows = [await time_op(case, streams) for case in CASES]
            print_table("Queued ops on float32", ["Op", "In process", *streams], rows)


if __name__ == "__main__":
    asyncio.run(main())
