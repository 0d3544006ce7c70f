"""Changes of devices' health and incarnation, as they happen."""

import contextlib
import time
from typing import Self

from deviced.common.errors import FailedPrecondition, Unavailable
from deviced.objects.mode import Mode, Scoped
from deviced.objects.records import Device, device_record
from deviced.session import deadline
from deviced.session.session import Session
from deviced.v1.device_pb2 import WatchDevicesRequest


class DeviceWatch(Scoped[Mode]):
    """Gives each device, and gives it again when it changes. Use it in `with` and `for`.

    Like a generator, it ends with the first error, timeout or interruption.
    """

    def __init__(self, session: Session, pattern: str) -> None:
        self._session = session
        self._ends_at = deadline.moment()
        self._has_ended = False
        self._call = contextlib.ExitStack()
        request = WatchDevicesRequest(pattern=pattern)
        responses = session.responses(session.stubs.devices.WatchDevices, request)
        self._read = self._call.enter_context(responses)

    def __iter__(self) -> Self:
        if not self._session.transport.blocks:
            raise TypeError("this object comes from deviced.aio; use `async for`")
        return self

    def __next__(self) -> Device:
        device: Device = self._session.drive(self.__anext__())
        return device

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Device:
        if self._has_ended:
            raise FailedPrecondition("this watch has ended; start another", "CLOSED")
        try:
            with (
                contextlib.suppress(Unavailable),
                deadline.timeout(self._ends_at - time.monotonic()),
            ):
                if (response := await self._read()) is not None:
                    return device_record(response.device)
            raise Unavailable("the server has stopped, or the connection to it is lost")
        except BaseException:
            await self._leave(cleanly=False)
            raise

    async def _leave(self, *, cleanly: bool) -> None:
        self._has_ended = True
        self._call.close()
