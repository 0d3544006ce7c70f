"""Takes a device out of service, once the work under way on it has ended."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from deviced.common.errors import StateLost, Unavailable
from deviced.v1.device_pb2 import Device
from deviced_server.core.executor import Executor
from deviced_server.executor.link_pb2 import Call

# A client that has been silent this long is taken to be between jobs.
QUIET_SECONDS = 0.5


def refusal(device: Device) -> Unavailable:
    return Unavailable(f"{device.name} has been drained; `deviced resume` ends that", "DRAINING")


async def drain(executors: Sequence[Executor], seconds: float) -> bool:
    """Says whether their work ended in time. New streams are refused, so that it can."""
    for executor in executors:
        executor.link.send(Call(refuse_streams=refusal(executor.device).to_proto()))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await asyncio.gather(*map(_until_quiet, executors))
            return True
    return False


async def _until_quiet(executor: Executor) -> None:
    with contextlib.suppress(StateLost):
        while True:
            if (await executor.stats()).totals.queued_commands or executor.builds:
                executor.last_worked = time.monotonic()
            elif time.monotonic() - executor.last_worked > QUIET_SECONDS:
                return
            await asyncio.sleep(QUIET_SECONDS / 10)
