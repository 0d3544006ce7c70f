"""The notices that wait to be sent on a lease's Attach call."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from deviced.common import limits
from deviced.common.errors import Error, LeaseExpired
from deviced.v1.queue_pb2 import Answer, AttachResponse, Notice
from deviced_server.core.backlog import Backlog
from deviced_server.executor.link_pb2 import Reply

# With one more notice, this stays under the 4 MiB that gRPC clients take by default.
_RESPONSE_BYTES = 2 * limits.MIB
_MOST_KEPT = 65_536


class Mailbox:
    """A notice counts against the backlog from its promise until it has been sent."""

    def __init__(self, backlog: Backlog, is_resumable: bool) -> None:
        self.is_resumable = is_resumable
        self.accepted = 0  # The last batch, of which a resumable client is told.
        self._unconfirmed: deque[bytes] = deque()  # Responses that it may not have got.
        self._unconfirmed_bytes = 0
        self._confirmed = 0
        self._backlog = backlog
        self._notices: deque[tuple[bytes, int]] = deque()
        self._weights: dict[int, int] = {}  # Of the answers to come, by sequence.
        self._promised = 0
        self._stirred = asyncio.Event()
        self._is_closing = False
        self._failure: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def confirm(self, received: int) -> None:
        while self._unconfirmed and self._confirmed < received:
            self._keep(-len(self._unconfirmed.popleft()))
            self._confirmed += 1

    def missed(self, received: int) -> list[bytes]:
        """Begins a call, and returns the responses that it must send again."""
        self._is_closing = False
        self.confirm(received)
        if received != self._confirmed:
            self.fail(lost := LeaseExpired("the lease cannot be resumed: answers have been lost"))
            raise lost
        return list(self._unconfirmed)

    def nudge(self) -> None:
        """Sends a response even with no notice, for the sake of its `accepted`."""
        self._add(b"", 0)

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

    def refuse(self, sequence: int, error: Error) -> None:
        """Answers a batch for which nothing was promised."""
        self.post(Notice(answer=Answer(sequence=sequence, error=error.to_proto())))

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
            self.confirm(self._confirmed + len(self._unconfirmed))
            self._notices.clear()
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
                try:
                    await send(self._numbered(parts) if self.is_resumable else b"".join(parts))
                finally:
                    self._count(-total)
            elif self._is_closing and not self._promised:
                return
            else:
                self._stirred.clear()
                await self._stirred.wait()
        raise self._failure

    def _numbered(self, parts: list[bytes]) -> bytes:
        number = self._confirmed + len(self._unconfirmed) + 1
        parts.append(AttachResponse(number=number, accepted=self.accepted).SerializeToString())
        self._unconfirmed.append(response := b"".join(parts))
        self._keep(len(response))
        # Were these in the backlog, a full one would keep out the request that confirms them.
        while self._keeps_too_much():
            self.confirm(self._confirmed + 1)
        return response

    def _keeps_too_much(self) -> bool:
        identity = self._backlog.identity
        is_over = 0 < identity.info.quotas.buffer_bytes < identity.resendable_bytes
        most_bytes = limits.MAX_READ_BYTES if is_over else limits.MAX_BACKLOG_BYTES
        return self._unconfirmed_bytes > most_bytes or len(self._unconfirmed) > _MOST_KEPT

    def _keep(self, nbytes: int) -> None:
        self._unconfirmed_bytes += nbytes
        self._backlog.identity.resendable_bytes += nbytes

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
