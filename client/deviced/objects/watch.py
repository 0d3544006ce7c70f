"""Changes of devices' health and incarnation, as they happen."""

import contextlib
from typing import Self

from deviced.common.errors import Unavailable
from deviced.objects.mode import Mode, Scoped
from deviced.objects.records import Device, device_record
from deviced.session.session import Session
from deviced.v1.device_pb2 import WatchDevicesRequest


class DeviceWatch(Scoped[Mode]):
    """Gives each device, and gives it again when it changes. Use it in `with` and `for`."""

    def __init__(self, session: Session, pattern: str) -> None:
        self._session = session
        self._call = contextlib.ExitStack()
        request = WatchDevicesRequest(pattern=pattern)
        responses = session.responses(session.stubs.devices.WatchDevices, request, None)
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
        with contextlib.suppress(Unavailable):
            if (response := await self._read()) is not None:
                return device_record(response.device)
        raise Unavailable("the server has stopped, or the connection to it is lost")

    async def _leave(self, *, cleanly: bool) -> None:
        self._call.close()
