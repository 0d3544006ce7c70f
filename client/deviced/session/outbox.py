"""Gathers commands into batches, and matches the server's notices to them. It does no I/O.

There is no timer on commands: the sender is woken by the first, and takes whatever has gathered
by the time it runs. Only frees wait a moment, to share a message with whatever comes next.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from deviced.common import limits
from deviced.common.errors import Error
from deviced.common.recent import RecentEndings
from deviced.session.draft import FREE_WEIGHT, Draft
from deviced.session.promise import Promise
from deviced.session.queue import Queue
from deviced.v1 import error_pb2
from deviced.v1.queue_pb2 import Answer, AttachRequest, AttachResponse

FREE_DELAY_SECONDS = 0.02

_REQUEST_WEIGHT = 1 * limits.MIB
# A Unix socket takes a message of this size whole or not at all.
_IN_PLACE_WEIGHT = 32 * limits.KIB
_UNSENT_WEIGHT = 8 * limits.MIB
_LOSSES_REMEMBERED = 64
_FULL_OF_FREES = limits.MAX_BATCH_FREES * FREE_WEIGHT


class Sender(Protocol):
    def wake(self) -> None:
        """Has `Outbox.take` called until it returns None."""

    def poll(self) -> None: ...

    def hurry(self) -> None:
        """A batch is full, and the caller may go on queueing without a pause."""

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
        # Where a dropped call can be made again: how often it was, and the last response.
        self.attempt = self.received = 0
        self.sent: deque[tuple[int, Draft]] | None = None  # With each one's last batch.
        self._losses = RecentEndings[int](_LOSSES_REMEMBERED)
        self._queues: dict[int, Queue] = {}
        self._is_sending = False  # From one `take` that gives a request to the next.
        self._sequence = 0
        self._sealed: deque[Draft] = deque()
        self._sealed_weight = 0
        self._awaited: dict[int, Promise] = {}

    def queue(self, executor_id: int) -> Queue:
        with self.lock:
            if executor_id not in self._queues:
                queue = Queue(self, executor_id)
                if executor_id in self._losses:  # Its end was told before its opening was.
                    queue.failure = self._losses[executor_id]
                    return queue
                self._queues[executor_id] = queue
            return self._queues[executor_id]

    def flush(self, *, frees: bool = True) -> int:
        """Sends the commands so far, and lone frees if asked. Returns the last batch's number."""
        with self.lock:
            if frees:
                self.flush_is_planned = False
            for queue in self._queues.values():
                if queue.open.weight or (frees and queue.frees):
                    self.seal(queue)
            return self._sequence

    @property
    def has_sealed(self) -> bool:
        return bool(self._sealed)

    @property
    def unanswered(self) -> int:
        return len(self._awaited)

    def take(self, attempt: int) -> AttachRequest | None:
        with self.lock:
            if attempt != self.attempt:
                return None
            if not self._sealed:
                for queue in self._queues.values():
                    if queue.open.weight:
                        self.seal(queue)
            self._is_sending = bool(self._sealed)
            if not self._sealed:
                self.sender_is_awake = False
                return None
            first = self._sealed.popleft()
            request, total = first.request, first.weight
            while self._sealed and total < _REQUEST_WEIGHT:
                request.MergeFrom((more := self._sealed.popleft()).request)
                total += more.weight
            self._sealed_weight -= total
            if self.sent is not None:
                request.received, first.weight = self.received, total
                self.sent.append((request.batches[-1].sequence, first))
            if self.room is not None and self._sealed_weight < _UNSENT_WEIGHT:
                self.room.fulfil(Answer())
                self.room = None
        return request

    def rewind(self) -> bool:
        """Has the next call send again what may not have arrived. False if all has failed."""
        with self.lock:
            self.attempt += 1
            self.sender_is_awake = True
            while self.sent:
                self._sealed.appendleft(draft := self.sent.pop()[1])
                self._sealed_weight += draft.weight
            if self.failure is None and self.attached.answer is not None:
                self.attached = Promise()
            return self.failure is None

    def send_in_place(self, try_send: Callable[[bytes], Iterator[object]]) -> None:
        """Sends a lone small batch on the caller's thread, if the sender is not in the way.

        `try_send` returns an iterator that sends, and yields once it has, in one call into C. So
        even under Ctrl-C, a batch is either sent and gone, or left for the sender.
        """
        with self.lock:
            if self._is_sending or len(self._sealed) != 1 or self._sealed_weight > _IN_PLACE_WEIGHT:
                return
            sent: list[object] = []
            try:
                sent.extend(try_send(self._sealed[0].request.SerializeToString()))
            finally:
                if sent:
                    del self._sealed[0]
                    self._sealed_weight = 0

    def seal(self, queue: Queue, promise: Promise | None = None) -> int:
        """Numbers the queue's open batch, and returns that number. It needs the lock."""
        self.wake_sender()
        sequence, closed, fresh = self._sequence + 1, queue.open, Draft(queue.executor_id)
        closed.close(sequence, queue.frees)
        # No call stands among these lines, so Ctrl-C cannot come between them.
        queue.open, self._sequence = fresh, sequence
        self._sealed += (closed,)
        self._sealed_weight += closed.weight
        if promise is not None:
            self._awaited[sequence] = promise
        if self.room is None and self._sealed_weight >= _UNSENT_WEIGHT:
            self.room = Promise()
        if closed.weight >= _FULL_OF_FREES and queue.frees:
            self.seal(queue)
        return sequence

    def wake_sender(self) -> None:
        if not self.sender_is_awake:
            self.sender.wake()
            self.sender_is_awake = True

    def receive(self, response: AttachResponse) -> None:
        """It may be given the same response again, if Ctrl-C cut it short."""
        self.attached.fulfil(_NOTHING)
        if self.sent is not None and response.number:
            self.received = response.number
            with self.lock:
                while self.sent and self.sent[0][0] <= response.accepted:
                    self.sent.popleft()
        for notice in response.notices[:]:
            match notice.WhichOneof("kind"):
                case "answer":
                    answer = notice.answer
                    if promise := self._awaited.get(sequence := answer.sequence):
                        promise.fulfil(answer)
                        self._awaited.pop(sequence, None)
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
                case "kernel_output":
                    # A closed or narrow standard output must not cost the notices that follow.
                    with contextlib.suppress(OSError, ValueError):
                        print(notice.kernel_output.text, end="", flush=True)
                case "ending":
                    self.fail(Error.from_proto(notice.ending))
                # A rejection needs no handling: it also fails the stream and the results.

    def lose_executor(self, executor_id: int, loss: error_pb2.Error) -> None:
        with self.lock:
            self._losses.add(executor_id, loss)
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
            self.sent = None
            promises = [self.attached, self.room, *self._awaited.values()]
            self._awaited.clear()
            self.room = None
        for promise in filter(None, promises):
            promise.fulfil(Answer(error=self.failure))


_NOTHING = Answer()
