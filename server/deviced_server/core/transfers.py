"""Moves arrays in chunks. The server holds only a few chunks of each at a time."""

import itertools
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable

from deviced.common import chunks
from deviced.common.errors import Cancelled, Error, InvalidArgument
from deviced.common.limits import MAX_CHUNK_BYTES
from deviced.v1.array_pb2 import ArraySpec
from deviced_server.core.tenancy import Tenancy
from deviced_server.executor.link_pb2 import Binding, Call, EndUpload
from deviced_server.executor.replies import PendingReply

_CHUNKS_AHEAD = 2


class Reader:
    """Keeps an array from the moment it is made, until `close`."""

    def __init__(self, tenancy: Tenancy, handle: int) -> None:
        self._tenancy = tenancy
        self._pin, self._completion = tenancy.pin_array(handle)

    async def spec(self) -> ArraySpec:
        """Waits until the array is complete."""
        return (await self._completion).array.spec

    async def size_bytes(self) -> int:
        return (await self._completion).array.size_bytes

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yields encoded DownloadResponses that hold only data, and at least one."""
        size, mover = await self.size_bytes(), self._tenancy.executor.link.chunks
        offsets = iter(range(0, size or 1, MAX_CHUNK_BYTES))
        asked: deque[PendingReply] = deque()
        while True:
            for offset in itertools.islice(offsets, _CHUNKS_AHEAD - len(asked)):
                length = min(MAX_CHUNK_BYTES, size - offset)
                asked.append(await mover.start_reading(self._pin.number, offset, length))
            if not asked:
                return
            await asked[0]
            yield asked.popleft().payload

    def close(self) -> None:
        self._pin.release()


class Writer:
    """Takes charge of a declared upload from the moment it is made. `fill` must follow."""

    def __init__(self, tenancy: Tenancy, handle: int) -> None:
        self._tenancy = tenancy
        self._link = tenancy.executor.link
        self._pin = self._link.new_pin()
        self._room = tenancy.ask(Call(begin_upload=Binding(pin=self._pin.number, handle=handle)))

    async def fill(self, source: Callable[[ArraySpec], AsyncIterable[bytes | memoryview]]) -> None:
        """However this ends, the array is then complete or failed, and its stream goes on."""
        ending = EndUpload(pin=self._pin.number)
        try:
            await self._write(source)
        except BaseException as failure:
            error = failure if isinstance(failure, Error) else Cancelled("the upload was cut off")
            ending.error.CopyFrom(error.to_proto())
            raise
        finally:
            verdict = self._link.ask(Call(end_upload=ending))
        await verdict

    async def _write(
        self, source: Callable[[ArraySpec], AsyncIterable[bytes | memoryview]]
    ) -> None:
        array = (await self._room).array
        missing = array.size_bytes
        async for chunk in source(array.spec):
            self._tenancy.check_alive()
            await self._link.chunks.write(self._pin.number, chunk)
            missing -= len(chunk)
            if missing < 0:
                return  # The executor says why.


def copy(writer: Writer, open_reader: Callable[[], Reader]) -> Awaitable[None]:
    """Takes hold of the source at once. Any failure, finding it included, goes to the array."""
    try:
        reader: Reader | Error = open_reader()
    except Error as error:
        reader = error

    async def source(expected: ArraySpec) -> AsyncIterator[bytes | memoryview]:
        if isinstance(reader, Error):
            raise reader
        if await reader.spec() != expected:
            raise InvalidArgument("a copy's source has another spec", "OPERAND_MISMATCH")
        async for chunk in reader.chunks():
            yield chunks.DOWNLOAD.unwrap(chunk) or b""

    async def fill() -> None:
        try:
            await writer.fill(source)
        finally:
            if isinstance(reader, Reader):
                reader.close()

    return fill()
