"""Moves arrays in chunks. The server holds only a few chunks of each at a time."""

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable

from deviced.common.errors import Cancelled, Error, InvalidArgument
from deviced.common.limits import MAX_CHUNK_BYTES
from deviced.v1.array_pb2 import ArraySpec
from deviced_server.core.tenancy import Tenancy
from deviced_server.executor.link import PendingReply
from deviced_server.executor.link_pb2 import Binding, Call, EndUpload, ReadChunk

_CHUNKS_AHEAD = 2


class Reader:
    """Keeps an array from the moment it is made, until `close`."""

    def __init__(self, tenancy: Tenancy, handle: int) -> None:
        self._tenancy = tenancy
        self._pin, self._completion = tenancy.pin_array(handle)

    async def spec(self) -> ArraySpec:
        """Waits until the array is complete."""
        return (await self._completion).array.spec

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yields at least one."""
        size = (await self._completion).array.size_bytes
        offsets = deque(range(0, size or 1, MAX_CHUNK_BYTES))
        asked: deque[PendingReply] = deque()
        while offsets or asked:
            while offsets and len(asked) < _CHUNKS_AHEAD:
                read = ReadChunk(pin=self._pin.number, offset=offsets.popleft())
                asked.append(self._tenancy.ask(Call(read_chunk=read)))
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
            self._link.send(Call(write_chunk=self._pin.number), payload=chunk)
            missing -= len(chunk)
            if missing < 0:
                return  # The executor says why.
            await self._link.writable.wait()


def copy(writer: Writer, open_reader: Callable[[], Reader]) -> Awaitable[None]:
    """Takes hold of the source at once. Any failure, finding it included, goes to the array."""
    try:
        reader: Reader | Error = open_reader()
    except Error as error:
        reader = error

    async def source(expected: ArraySpec) -> AsyncIterator[bytes]:
        if isinstance(reader, Error):
            raise reader
        if await reader.spec() != expected:
            raise InvalidArgument("a copy's source has another spec", "OPERAND_MISMATCH")
        async for chunk in reader.chunks():
            yield chunk

    async def fill() -> None:
        try:
            await writer.fill(source)
        finally:
            if isinstance(reader, Reader):
                reader.close()

    return fill()
