"""Gathers commands into batches, and matches the server's notices to them. It does no I/O.

There is no timer on commands: the sender is woken by the first, and takes whatever has gathered
by the time it runs. Only frees wait a moment, to share a message with whatever comes next.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from deviced.common import limits
from deviced.common.errors import Error
from deviced.common.ops import Op
from deviced.common.values import Scalar, pack_scalar
from deviced.session.promise import Promise
from deviced.v1 import error_pb2
from deviced.v1.queue_pb2 import Answer, AttachRequest, AttachResponse, Command, Copy

FREE_DELAY_SECONDS = 0.02

# Weights are as in the server's backlog, and never less than the bytes on the wire.
_BATCH_WEIGHT = 1 * limits.MIB
_UNSENT_WEIGHT = 8 * limits.MIB
_FREE_WEIGHT = 10
_FULL_OF_FREES = limits.MAX_BATCH_FREES * _FREE_WEIGHT


class Sender(Protocol):
    def wake(self) -> None:
        """Has `Outbox.take` called until it returns None."""

    def flush_later(self) -> None:
        """Has `Outbox.flush` called after a moment. It must be safe to call from `__del__`."""


class Outbox:
    """Any thread may use it."""

    def __init__(self, sender: Sender) -> None:
        self.lock = threading.Lock()
        self.sender = sender
        self.sender_is_awake = False
        self.flush_is_planned = False
        self.attached = Promise()
        self.room: Promise | None = None  # Set while too much is unsent.
        self.failure: error_pb2.Error | None = None
        self._queues: dict[int, Queue] = {}
        self._sequence = 0
        self._sealed: deque[tuple[AttachRequest, int]] = deque()
        self._sealed_weight = 0
        self._awaited: dict[int, Promise] = {}

    def queue(self, executor_id: int) -> "Queue":
        with self.lock:
            if executor_id not in self._queues:
                self._queues[executor_id] = Queue(self, executor_id)
            return self._queues[executor_id]

    def flush(self, *, frees: bool = True) -> int:
        """Sends the commands so far, and lone frees if asked. Returns the last batch's number."""
        with self.lock:
            if frees:
                self.flush_is_planned = False
            for queue in self._queues.values():
                if queue.weight or (frees and queue.frees):
                    self.seal(queue)
            return self._sequence

    @property
    def unanswered(self) -> int:
        return len(self._awaited)

    def take(self) -> AttachRequest | None:
        with self.lock:
            if not self._sealed:
                for queue in self._queues.values():
                    if queue.weight:
                        self.seal(queue)
            if not self._sealed:
                self.sender_is_awake = False
                return None
            request, total = self._sealed.popleft()
            while self._sealed and total < _BATCH_WEIGHT:
                more, weight = self._sealed.popleft()
                request.MergeFrom(more)
                total += weight
            self._sealed_weight -= total
            if self.room is not None and self._sealed_weight < _UNSENT_WEIGHT:
                self.room.fulfil(Answer())
                self.room = None
        return request

    def seal(self, queue: "Queue", promise: Promise | None = None) -> int:
        """Numbers the queue's open batch, and returns that number. It needs the lock."""
        sequence = self._sequence = self._sequence + 1
        request, weight = queue.close_batch(sequence)
        self._sealed.append((request, weight))
        self._sealed_weight += weight
        if promise is not None:
            self._awaited[sequence] = promise
        if self.room is None and self._sealed_weight >= _UNSENT_WEIGHT:
            self.room = Promise()
        self.wake_sender()
        if weight >= _FULL_OF_FREES and queue.frees:
            self.seal(queue)
        return sequence

    def wake_sender(self) -> None:
        if not self.sender_is_awake:
            self.sender_is_awake = True
            self.sender.wake()

    def receive(self, response: AttachResponse) -> None:
        self.attached.fulfil(_NOTHING)
        for notice in response.notices[:]:
            match notice.WhichOneof("kind"):
                case "answer":
                    if promise := self._awaited.pop(notice.answer.sequence, None):
                        promise.fulfil(notice.answer)
                case "stream_failure":
                    failure = notice.stream_failure
                    queue = self._queues.get(failure.executor_id)
                    if queue is not None and failure.stream in queue.stream_errors:
                        queue.stream_errors[failure.stream] = failure.error
                case "executor_loss":
                    self.lose_executor(notice.executor_loss.executor_id, notice.executor_loss.error)
                case "region_release":
                    if queue := self._queues.get(notice.region_release.executor_id):
                        queue.on_region_release(notice.region_release.region)
                case "ending":
                    self.fail(Error.from_proto(notice.ending))
                # A rejection needs no handling: it also fails the stream and the results.

    def lose_executor(self, executor_id: int, loss: error_pb2.Error) -> None:
        with self.lock:
            if queue := self._queues.pop(executor_id, None):
                queue.failure = loss

    def fail(self, error: Error) -> None:
        """Ends every wait, and refuses all later work."""
        with self.lock:
            self.failure = self.failure or error.to_proto()
            for queue in self._queues.values():
                queue.failure = self.failure
            self._queues.clear()
            self._sealed.clear()
            promises = [self.attached, self.room, *self._awaited.values()]
            self._awaited.clear()
            self.room = None
        for promise in filter(None, promises):
            promise.fulfil(Answer(error=self.failure))


class Queue:
    """The outbox's open batch for one executor."""

    def __init__(self, outbox: Outbox, executor_id: int) -> None:
        self.executor_id = executor_id
        self.failure = outbox.failure
        self.frees: deque[int] = deque()
        self.stream_errors: dict[int, error_pb2.Error | None] = {}  # For each open stream.
        self.on_region_release: Callable[[int], None] = lambda region: None
        self._outbox = outbox
        self._last_sync: dict[int, Promise] = {}  # Of the batch before the open one, by handle.
        self._open_batch()

    def check_alive(self) -> None:
        if self.failure is not None:
            raise Error.from_proto(self.failure)

    def run(
        self,
        stream: int,
        primitive: Op | int,
        inputs: Sequence[int],
        scalars: Sequence[Scalar],
        outputs: Sequence[int],
        weight: int,
    ) -> None:
        """`primitive` is an op, or the handle of a held primitive."""
        key = primitive if isinstance(primitive, int) else primitive.key
        outbox = self._outbox
        with outbox.lock:
            if self.failure is not None:
                self.check_alive()
            index = self._primitives.get(key)
            if index is None:
                index = self._primitives[key] = self._refer_to(primitive)
            command = self._commands.add()
            try:
                command.stream = stream
                run = command.run
                run.primitive = index
                run.inputs.extend(inputs)
                run.outputs.extend(outputs)
                for scalar in scalars:
                    pack_scalar(scalar, run.scalars.add())
            except KeyboardInterrupt:
                del self._commands[-1]
                raise
            self.weight += weight
            if self.weight >= _BATCH_WEIGHT:
                outbox.seal(self)
            elif not outbox.sender_is_awake:
                outbox.wake_sender()

    def add(self, command: Command, weight: int = limits.COMMAND_WEIGHT) -> None:
        with self._outbox.lock:
            self._append(command, weight)
            if self.weight >= _BATCH_WEIGHT:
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
            promise = None if self.weight else self._last_sync.get(handle)
            if promise is None or promise.answer is not None:
                self._batch.query.sync = handle
                self._outbox.seal(self, promise := Promise())
                self._last_sync[handle] = promise
            return promise

    def copy(self, declaration: Command, copy: Copy) -> None:
        """Ends the batch with an upload and the query that fills it. Failure goes to the stream."""
        with self._outbox.lock:
            self._append(declaration, limits.COMMAND_WEIGHT)
            self._batch.query.copy.CopyFrom(copy)
            self._outbox.seal(self)

    def read(self, array: int, max_bytes: int = 0, region: int = 0) -> Promise:
        """Ends the batch with a Read query."""
        promise = Promise()
        with self._outbox.lock:
            self.check_alive()
            read = self._batch.query.read
            read.array, read.max_bytes, read.region = array, max_bytes, region
            self._outbox.seal(self, promise)
        return promise

    def free(self, handle: int) -> None:
        """Takes no lock, as `__del__` may call it on a thread that holds one."""
        if self.failure is None:
            self.frees.append(handle)
            if not self._outbox.flush_is_planned:
                self._outbox.flush_is_planned = True
                self._outbox.sender.flush_later()

    def close_batch(self, sequence: int) -> tuple[AttachRequest, int]:
        """Under the lock, every command that names a freed handle is in this batch or before it."""
        request, batch, weight = self._request, self._batch, self.weight
        self._open_batch()
        batch.sequence = sequence
        count = min(len(self.frees), limits.MAX_BATCH_FREES)
        if count:
            batch.frees.extend([self.frees.popleft() for _ in range(count)])
        return request, weight + limits.COMMAND_WEIGHT + count * _FREE_WEIGHT

    def _open_batch(self) -> None:
        self.weight = 0
        # Made inside a request, because protobuf would copy it into one.
        self._request = AttachRequest()
        self._batch = self._request.batches.add()
        self._batch.executor_id = self.executor_id
        self._commands = self._batch.commands
        self._primitives: dict[bytes | int, int] = {}
        self._last_sync.clear()

    def _append(self, command: Command, weight: int) -> None:
        self.check_alive()
        self._commands.append(command)
        self.weight += weight

    def _refer_to(self, primitive: Op | int) -> int:
        if isinstance(primitive, int):
            self._batch.primitives.add(held=primitive)
        else:
            self._batch.primitives.add().primitive_descriptor.MergeFromString(primitive.key)
            self.weight += len(primitive.key)
        return len(self._batch.primitives) - 1


_NOTHING = Answer()
