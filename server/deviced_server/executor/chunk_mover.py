"""The server's end of the staging slots."""

import asyncio
from typing import TYPE_CHECKING

from deviced.common import chunks
from deviced_server.executor.link_pb2 import Call, Chunk, Reply
from deviced_server.executor.replies import PendingReply

if TYPE_CHECKING:
    from deviced_server.executor.link import Link


class ChunkMover:
    """A slot is held only while the executor works, so no slow client can keep one."""

    def __init__(self, link: "Link", slots: list[memoryview]) -> None:
        self._link = link
        self._slots = slots
        self._free: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(len(slots)):
            self._free.put_nowait(slot)

    async def write(self, pin: int, data: bytes | memoryview) -> None:
        """Appends to a pinned upload, and returns before the executor has."""
        rest = memoryview(data)
        while rest:
            slot = await self._take_slot()
            part, rest = rest[: len(self._slots[slot])], rest[len(self._slots[slot]) :]
            self._slots[slot][: len(part)] = part
            call = Call(write_chunk=Chunk(pin=pin, slot=slot, size=len(part)))
            self._link.send(call, on_reply=lambda *_, slot=slot: self._free.put_nowait(slot))

    async def start_reading(self, pin: int, offset: int, size: int) -> PendingReply:
        """The reply's payload is the chunk, as an encoded DownloadResponse."""
        slot, pending = await self._take_slot(), PendingReply()

        def take_out(reply: Reply, _: bytes) -> None:
            pending(reply, chunks.DOWNLOAD.wrap(self._slots[slot][:size]))
            self._free.put_nowait(slot)

        call = Call(read_chunk=Chunk(pin=pin, slot=slot, size=size, offset=offset))
        self._link.send(call, on_reply=take_out)
        return pending

    async def _take_slot(self) -> int:
        slot = await self._free.get()
        if self._link.loss is not None:
            self._free.put_nowait(slot)  # For the next who waits.
            self._link.check_alive()
        return slot
