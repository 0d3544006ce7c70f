"""A client's work for one executor."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from deviced.common import limits
from deviced.common.errors import Error
from deviced.common.values import Scalar
from deviced.session.draft import Draft
from deviced.session.promise import Promise
from deviced.v1 import error_pb2
from deviced.v1.queue_pb2 import Command, Copy, Launch

if TYPE_CHECKING:
    from deviced.session.outbox import Outbox

_BATCH_WEIGHT = 256 * limits.COMMAND_WEIGHT


class Queue:
    """Any thread may use it. The outbox's lock guards its open batch."""

    def __init__(self, outbox: "Outbox", executor_id: int) -> None:
        self.executor_id = executor_id
        self.failure = outbox.failure
        self.open = Draft(executor_id)
        self.frees: deque[int] = deque()
        self.stream_errors: dict[int, error_pb2.Error | None] = {}  # For each open stream.
        self.on_region_release: Callable[[int], None] = lambda region: None
        self._outbox = outbox
        self._held: list[int] = []
        self._freed_while_held: set[int] = set()
        # The last sync's handle and promise, and the batch that followed it.
        self._last_sync: tuple[int, Promise, Draft] | None = None

    def check_alive(self) -> None:
        if self.failure is not None:
            raise Error.from_proto(self.failure)

    def poll(self) -> None:
        """Brings `failure`, `stream_errors` and the regions up to date, without waiting."""
        self._outbox.sender.poll()

    def run(
        self,
        stream: int,
        primitive: bytes | int,
        inputs: Sequence[int],
        scalars: Sequence[Scalar],
        outputs: Sequence[int],
        weight: int,
        launch: Launch | None = None,
    ) -> None:
        outbox = self._outbox
        with outbox.lock:
            if self.failure is not None:
                self.check_alive()
            self.open.add_run(stream, primitive, inputs, scalars, outputs, weight, launch)
            if self.open.weight < _BATCH_WEIGHT:
                if not outbox.sender_is_awake:
                    outbox.wake_sender()
                return
            outbox.seal(self)
        outbox.sender.hurry()

    def add(self, command: Command, weight: int = limits.COMMAND_WEIGHT) -> None:
        with self._outbox.lock:
            self._append(command, weight)
            if self.open.weight >= _BATCH_WEIGHT:
                self._outbox.seal(self)
            self._outbox.wake_sender()

    def send(self, command: Command) -> int:
        """Ends the batch with this command, and returns the batch's number."""
        with self._outbox.lock:
            self._append(command, limits.COMMAND_WEIGHT)
            return self._outbox.seal(self)

    def sync(self, handle: int) -> Promise:
        """Ends the batch with a sync query. A caller that polls gets its last one again."""
        with self._outbox.lock:
            self.check_alive()
            if self._last_sync is not None and not self.open.weight:
                synced, promise, following = self._last_sync
                if synced == handle and following is self.open and promise.answer is None:
                    return promise
            self.open.batch.query.sync = handle
            self._outbox.seal(self, promise := Promise())
            self._last_sync = handle, promise, self.open
        return promise

    def read(self, array: int, max_bytes: int = 0, region: int = 0) -> Promise:
        """Ends the batch with a Read query."""
        with self._outbox.lock:
            self.check_alive()
            read = self.open.batch.query.read
            read.array, read.max_bytes, read.region = array, max_bytes, region
            self._outbox.seal(self, promise := Promise())
        return promise

    def copy(self, declaration: Command, copy: Copy) -> None:
        """Ends the batch with an upload and the query that fills it. Failure goes to the stream."""
        with self._outbox.lock:
            self._append(declaration, limits.COMMAND_WEIGHT)
            self.open.batch.query.copy.CopyFrom(copy)
            self._outbox.seal(self)

    @contextlib.contextmanager
    def holding(self, handle: int) -> Iterator[None]:
        """Puts off a free of the handle, for a call that names it again after a wait."""
        self._held.append(handle)
        try:
            yield
        finally:
            self._held.remove(handle)
            if handle in self._freed_while_held:
                self._freed_while_held.discard(handle)
                self.free(handle)

    def free(self, handle: int) -> None:
        """Takes no lock, as `__del__` may call it on a thread that holds one."""
        if handle in self._held:
            self._freed_while_held.add(handle)
        elif self.failure is None:
            self.frees.append(handle)
            if not self._outbox.flush_is_planned:
                self._outbox.flush_is_planned = True
                self._outbox.sender.flush_later()

    def _append(self, command: Command, weight: int) -> None:
        self.check_alive()
        self.open.weight += weight
        self.open.commands.append(command)
