"""Keeps one stream from running far ahead of the device, and so from holding up the others."""

from collections import deque

from deviced.common import limits
from deviced.objects.tenancy import Tenancy
from deviced.session import deadline
from deviced.session.promise import Promise

# A stream asks for a receipt after this much work, and waits once two are outstanding.
_CREDIT = 2048 * limits.COMMAND_WEIGHT
# A thread that is reading the lane does not hear when the outbox has room again.
_ROOM_SECONDS = 0.005


class Credit:
    def __init__(self, tenancy: Tenancy, stream: int) -> None:
        self.spent = 0
        self._session, self._queue, self._stream = tenancy.session, tenancy.queue, stream
        self._next_receipt = _CREDIT
        self._receipts: deque[Promise] = deque(maxlen=2)

    def spend(self, weight: int) -> None:
        self.spent += weight
        if self.spent >= self._next_receipt:
            self._next_receipt = self.spent + _CREDIT
            self._receipts.append(self._queue.sync(self._stream))
        elif self._session.outbox.room is None:
            return
        if self._session.transport.blocks:
            self._session.drive(self.drain())

    async def drain(self) -> None:
        session, receipts = self._session, self._receipts
        if session.outbox.has_sealed:
            await session.transport.give_way()
        if len(receipts) == 2 and (older := receipts[0]).answer is None:
            await session.wait(older)
        while (room := session.outbox.room) is not None:
            if deadline.has_passed():
                raise deadline.passed(0)
            await session.transport.wait(room, _ROOM_SECONDS)
        self._queue.check_alive()
