"""Reads the lane on whichever thread is waiting, which saves a handover in each round trip.

That may be the main thread, where Ctrl-C can strike after any call. So each step here either
happens whole, or can be done again.
"""

import contextlib
import math
import select
import socket
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue

from deviced.common.lane import frame
from deviced.session.lane import deliver
from deviced.session.outbox import Outbox
from deviced.session.promise import Promise

_READ_SIZE = (1 << 16,)
_DO_NOT_WAIT = (0x40,)  # Linux's MSG_DONTWAIT.
_LEFT_TO_THE_SENDER = contextlib.suppress(OSError)
# In case an interrupted leader leaves without waking its followers.
_FOLLOW_SECONDS = 0.1


class LaneReader:
    """One waiter leads, and reads for all. When it leaves, another takes over."""

    def __init__(self, lane: socket.socket, outbox: Outbox, on_end: Callable[[], None]) -> None:
        self._lane = lane
        self._outbox = outbox
        self._on_end = on_end
        self._parts: list[bytes] = []
        self._received = bytearray()
        self._roles: dict[str, object] = {}
        self._followers: set[SimpleQueue[None]] = set()

    def wait(self, promise: Promise, timeout: float | None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        me, roles = object(), self._roles
        with _LEFT_TO_THE_SENDER:
            self._outbox.send_in_place(self._try_send)
        while promise.answer is None:
            try:
                if roles.setdefault("leader", me) is not me:
                    self._follow(promise, timeout)
                elif promise.answer is None:
                    self._read(timeout)
            finally:
                if "leader" in roles and roles["leader"] is me:
                    del roles["leader"]
                    for follower in self._followers and tuple(self._followers):
                        follower.put(None)
            if deadline is not None and (timeout := deadline - time.monotonic()) <= 0:
                return

    def poll(self) -> None:
        """Takes in what has come, unless another thread is reading."""
        while self._outbox.failure is None and not self._roles and self._is_readable(0):
            self.wait(Promise(), 0)

    def _try_send(self, encoded: bytes) -> Iterator[int]:
        return map(self._lane.send, (frame(encoded),), _DO_NOT_WAIT)

    def _follow(self, promise: Promise, timeout: float | None) -> None:
        gate: SimpleQueue[None] = SimpleQueue()
        try:
            self._followers.add(gate)
            if promise.answer is None and self._roles:
                with contextlib.suppress(Empty):
                    gate.get(
                        timeout=_FOLLOW_SECONDS
                        if timeout is None
                        else min(timeout, _FOLLOW_SECONDS)
                    )
        finally:
            self._followers.discard(gate)

    def _read(self, timeout: float | None) -> None:
        parts, received = self._parts, self._received
        try:
            if not parts and (timeout is None or self._is_readable(timeout)):
                # One call into C both reads and stores, so no bytes can be dropped in between.
                parts.extend(map(self._lane.recv, _READ_SIZE))
            if parts == [b""]:
                self._on_end()
            elif parts:
                received += parts[0]
                del parts[0]
                deliver(received, self._outbox.receive)
        except OSError:
            self._on_end()
        except BaseException:
            deliver(received, self._outbox.receive)
            raise

    def _is_readable(self, timeout: float) -> bool:
        poller = select.poll()
        try:
            poller.register(self._lane, select.POLLIN)
        except ValueError:  # It has been closed, which reading will show.
            return True
        return bool(poller.poll(math.ceil(min(timeout, 3600) * 1000)))
