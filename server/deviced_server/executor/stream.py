"""A stream's state, and its pool of sub-streams."""

import bisect
import itertools
from collections import deque
from typing import Protocol

from deviced.common import limits
from deviced.v1.queue_pb2 import Notice
from deviced_server.backends.driver import Driver, Queue
from deviced_server.executor.account import Account
from deviced_server.executor.work import Failure, Task

_birth_order = itertools.count()


class Owner(Protocol):
    """Whoever must hear of a stream's load and failure."""

    client: int
    account: Account
    clock: float

    def charge(self, seconds: float) -> None: ...

    def add_backlog(self, weight: int) -> None: ...

    def report_failure(self, stream: int, error: Failure) -> None: ...

    def notify(self, notice: Notice) -> None: ...


class Stream:
    def __init__(self, owner: Owner, handle: int, name: str = "", priority: int = 0) -> None:
        self.owner = owner
        self.id = handle
        self.handle = handle  # 0 while no client can name it.
        self.name = name
        self.priority = priority
        self.error: Failure | None = None
        # The first task stays here until it has finished.
        self.queue: deque[Task] = deque()
        self.turn = 0  # Its place among ready streams of its priority.
        self.keeps_turn = False  # Whether it goes before other clients' too, to finish its job.
        self.starved_since: float | None = None
        self.device_queue: Queue | None = None  # Made for its first command on an accelerator.
        self.lender: Stream | None = None
        self.lent: set[Stream] = set()
        self._free: list[Stream] = []
        self._birth = next(_birth_order)

    def queue_on(self, driver: Driver) -> Queue | None:
        if not driver.is_host and (queue := self.device_queue or driver.new_queue(self.priority)):
            self.device_queue, queue.name = queue, self.name
        return self.device_queue

    def lend(self, handle: int) -> "Stream":
        """Lends the oldest free sub-stream that is drained and healthy, or a new one."""
        self._free = [each for each in self._free if each.error is None]
        # Work that is still queued could yet fail, and the next borrower would inherit that.
        sub_stream = next((each for each in self._free if not each.queue), None)
        if sub_stream is None:
            name = f"Sub-stream of {self.name}".encode()[: limits.MAX_NAME_BYTES]
            sub_stream = Stream(self.owner, handle, name.decode(errors="ignore"), self.priority)
        else:
            self._free.remove(sub_stream)
        sub_stream.handle, sub_stream.lender = handle, self
        self.lent.add(sub_stream)
        return sub_stream

    def release(self) -> list[int]:
        """Goes back to its lender, if it has one, and closes its own sub-streams.

        Returns the handles that end with this. Queued work still runs.
        """
        if lender := self.lender:
            lender.lent.remove(self)
            if self.error is None and len(lender._free) < limits.MAX_FREE_SUB_STREAMS:
                bisect.insort(lender._free, self, key=lambda each: each._birth)
        ended, closing = [], [self]
        while closing:  # Not recursive: sub-streams nest as deep as a client likes.
            stream = closing.pop()
            ended.append(stream.handle)
            closing.extend(stream.lent)
            stream.handle, stream.lender, stream.lent, stream._free = 0, None, set(), []
        return ended
