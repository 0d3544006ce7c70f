"""Takes a device out of service, once the work under way on it has ended."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from deviced.common import background
from deviced.common.errors import Cancelled, StateLost, Unavailable
from deviced.v1 import error_pb2
from deviced.v1.device_pb2 import Device
from deviced_server import logs
from deviced_server.core.device_manager import DeviceManager
from deviced_server.core.executor import Executor
from deviced_server.executor.link_pb2 import Call

# A client that has been silent this long is taken to be between jobs.
QUIET_SECONDS = 0.5
FAULT = "drained by an operator"


def refusal(device: Device) -> Unavailable:
    return Unavailable(f"{device.name} has been drained; `deviced resume` ends that", "DRAINING")


class Drains:
    def __init__(
        self, devices: DeviceManager, executors_on: Callable[[Device], list[Executor]]
    ) -> None:
        self._devices = devices
        self._executors_on = executors_on
        self._latest: dict[str, object] = {}  # For each drained device, the request that counts.

    def __contains__(self, device: Device) -> bool:
        return device.name in self._latest

    async def drain(self, device: Device, seconds: float) -> bool:
        """Says whether the work ended in time. It goes on if its caller leaves."""
        request = self._latest[device.name] = object()
        self._devices.set_fault(device, FAULT)
        self._refuse_streams(device, refusal(device).to_proto())
        logs.info("draining a device", device=device.name, seconds=seconds)
        return await asyncio.shield(
            background.start(self._close_when_quiet(device, seconds, request))
        )

    def resume(self, device: Device) -> None:
        if self._latest.pop(device.name, None):
            self._devices.set_fault(device, "")
            self._refuse_streams(device, error_pb2.Error())
            logs.info("device resumed", device=device.name)

    def _refuse_streams(self, device: Device, why: error_pb2.Error) -> None:
        for executor in self._executors_on(device):
            executor.link.send(Call(refuse_streams=why))

    async def _close_when_quiet(self, device: Device, seconds: float, request: object) -> bool:
        in_time = False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.gather(*map(_until_quiet, self._executors_on(device)))
                in_time = True
        if self._latest.get(device.name) is not request:
            raise Cancelled("the device was resumed, or drained anew, meanwhile")
        await asyncio.gather(*(x.link.close("was drained") for x in self._executors_on(device)))
        return in_time


async def _until_quiet(executor: Executor) -> None:
    with contextlib.suppress(StateLost):
        while True:
            if (await executor.stats()).totals.queued_commands or executor.builds:
                executor.last_worked = time.monotonic()
            elif time.monotonic() - executor.last_worked > QUIET_SECONDS:
                return
            await asyncio.sleep(QUIET_SECONDS / 10)
