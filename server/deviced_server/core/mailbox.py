"""The notices that wait to be sent on a lease's Attach call."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from deviced.common import limits
from deviced.v1.queue_pb2 import AttachResponse, Notice
from deviced_server.core.backlog import Backlog

# With one more notice, this stays under the 4 MiB that gRPC clients take by default.
_RESPONSE_BYTES = 2 * limits.MIB


class Mailbox:
    """A notice counts against the backlog from its promise until it has been sent."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._notices: deque[tuple[Notice, int]] = deque()
        self._promised = 0
        self._stirred = asyncio.Event()
        self._is_closing = False
        self._failure: BaseException | None = None

    def promise(self, weight: int) -> None:
        """Counts a notice that a later `fulfil` will bring."""
        if self._failure is None:
            self._promised += weight
            self._backlog.add_reply_bytes(weight)

    def fulfil(self, notice: Notice, weight: int) -> None:
        if self._failure is None:
            self._notices.append((notice, weight))
            self._stirred.set()

    def post(self, notice: Notice) -> None:
        self.promise(limits.COMMAND_WEIGHT)
        self.fulfil(notice, limits.COMMAND_WEIGHT)

    def close(self) -> None:
        """Lets `deliver` return once all that was promised has been sent."""
        self._is_closing = True
        self._stirred.set()

    def fail(self, failure: BaseException) -> None:
        """Drops what is unsent, and makes `deliver` raise."""
        if self._failure is None:
            self._failure = failure
            self._settle(self._promised)
            self._stirred.set()

    async def deliver(self, send: Callable[[AttachResponse], Awaitable[None]]) -> None:
        while self._failure is None:
            if self._notices:
                response, total = AttachResponse(), 0
                while self._notices and total < _RESPONSE_BYTES:
                    notice, weight = self._notices.popleft()
                    response.notices.append(notice)
                    total += weight
                await send(response)
                self._settle(min(total, self._promised))
            elif self._is_closing and not self._promised:
                return
            else:
                self._stirred.clear()
                await self._stirred.wait()
        raise self._failure

    def _settle(self, weight: int) -> None:
        self._promised -= weight
        self._backlog.add_reply_bytes(-weight)
