"""The notices that wait to be sent on a lease's Attach call."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from deviced.common import limits
from deviced.v1.queue_pb2 import Answer, AttachResponse, Notice
from deviced_server.core.backlog import Backlog
from deviced_server.executor.link_pb2 import Reply

# With one more notice, this stays under the 4 MiB that gRPC clients take by default.
_RESPONSE_BYTES = 2 * limits.MIB


class Mailbox:
    """A notice counts against the backlog from its promise until it has been sent."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._notices: deque[tuple[bytes, int]] = deque()
        self._weights: dict[int, int] = {}  # Of the answers to come, by sequence.
        self._promised = 0
        self._stirred = asyncio.Event()
        self._is_closing = False
        self._failure: BaseException | None = None

    def promise(self, sequence: int, weight: int) -> None:
        """Counts the answer to a batch, which a later `answer` will bring."""
        self._weights[sequence] = weight
        self._count(weight)

    def answer(self, sequence: int, reply: Reply, encoded: bytes) -> None:
        """A good answer comes from the executor ready to send."""
        if not encoded:
            error = reply.error if reply.HasField("error") else None
            encoded = _encode(Notice(answer=Answer(sequence=sequence, error=error)))
        self._add(encoded, self._weights.pop(sequence))

    def post(self, notice: Notice) -> None:
        self._count(limits.COMMAND_WEIGHT)
        self._add(_encode(notice), limits.COMMAND_WEIGHT)

    def close(self) -> None:
        """Lets `deliver` return once all that was promised has been sent."""
        self._is_closing = True
        self._stirred.set()

    def fail(self, failure: BaseException) -> None:
        """Drops what is unsent, and makes `deliver` raise."""
        if self._failure is None:
            self._count(-self._promised)
            self._failure = failure
            self._stirred.set()

    async def deliver(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        """Sends encoded AttachResponses. Joined end to end, several make one."""
        while self._failure is None:
            if self._notices:
                parts, total = [], 0
                while self._notices and total < _RESPONSE_BYTES:
                    notice, weight = self._notices.popleft()
                    parts.append(notice)
                    total += weight
                await send(b"".join(parts))
                self._count(-total)
            elif self._is_closing and not self._promised:
                return
            else:
                self._stirred.clear()
                await self._stirred.wait()
        raise self._failure

    def _add(self, encoded: bytes, weight: int) -> None:
        if self._failure is None:
            self._notices.append((encoded, weight))
            self._stirred.set()

    def _count(self, weight: int) -> None:
        if self._failure is None:
            self._promised += weight
            self._backlog.add_reply_bytes(weight)


def _encode(notice: Notice) -> bytes:
    return AttachResponse(notices=[notice]).SerializeToString()
