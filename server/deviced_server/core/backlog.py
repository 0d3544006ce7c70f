"""What keeps a lease's batches from piling up."""

import asyncio

from deviced.common import limits
from deviced_server.core.identity import Identity


class Backlog:
    """Full while an executor has too much of the lease's work, or too many replies are due."""

    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self.reply_bytes = 0
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._congested_executors: set[int] = set()

    def add_reply_bytes(self, weight: int) -> None:
        self.reply_bytes += weight
        self.identity.buffer_bytes += weight
        self._update()

    def set_congested(self, executor_id: int, congested: bool) -> None:
        if congested:
            self._congested_executors.add(executor_id)
        else:
            self._congested_executors.discard(executor_id)
        self._update()

    def _update(self) -> None:
        if self._congested_executors or self.reply_bytes > limits.MAX_BACKLOG_BYTES:
            self.has_room.clear()
        else:
            self.has_room.set()
