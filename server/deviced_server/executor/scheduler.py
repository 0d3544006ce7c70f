"""Runs any number of streams on a few threads.

A stream with work is in one place at a time: waiting for its first task's inputs, ready, running,
or starved of memory. After each launch it is ready again, so `ReadyStreams` decides at every
step. A failed stream never runs again, so any mention of it that is left in those places is
harmless.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from deviced.common.allocator import return_freed_memory
from deviced.common.errors import ResourceExhausted
from deviced_server.backends.driver import Driver
from deviced_server.executor.account import Account
from deviced_server.executor.memory import MemoryPool
from deviced_server.executor.process import yield_to_requests
from deviced_server.executor.ready import ReadyStreams
from deviced_server.executor.spans import Recorder
from deviced_server.executor.stream import Stream
from deviced_server.executor.work import Event, Failure, Launch, Outcome, Task, describe_failure

# A launch that is short of memory waits for its identity's work that was running, however long that
# takes. It waits this long for others', this long while any work goes on, and this long for none.
_OTHERS_SECONDS = 60.0
_PATIENCE_SECONDS = 5.0
_GRACE_SECONDS = 0.25
_RETRY_SECONDS = 0.025
_POOL_IDLE_SECONDS = 2.0
_MOST_RELIEF_THREADS = 16


class Scheduler:
    """Call its methods inside `with scheduler:`. Work is handed to threads when that block ends."""

    def __init__(
        self, pool: MemoryPool, driver: Driver, threads: int, flush_replies: Callable[[], None]
    ) -> None:
        self.busy: set[Stream] = set()
        self.last_progress = 0.0  # When a launch last ended, or a chunk moved.
        self.recorders: list[Recorder] = []
        self.is_shared = False  # Among identities.
        # Hears who is short of memory, and whether that is for its quota.
        self.on_shortage: Callable[[Account, bool], None] = lambda account, is_own: None
        self._threads = threads
        self._relief = ThreadPoolExecutor(_MOST_RELIEF_THREADS, "relief", yield_to_requests)
        self._pool = pool
        self._driver = driver
        self._flush_replies = flush_replies
        self._lock = threading.Lock()
        self._ready = ReadyStreams()
        self._submitted: deque[tuple[Stream, Task]] = deque()
        self._arrivals = itertools.count()
        self._running: dict[Stream, float] = {}  # Since when.
        self._queued_bytes = 0  # What all queued launches would take together.
        self._starved: list[Stream] = []
        # Calls that are due. Making them on the spot would recurse along chains of streams.
        self._due: deque[Callable[[], None]] = deque()
        self._sleepers = 0
        self._alarm: SimpleQueue[None] = SimpleQueue()
        self._planned_period = threading.TIMEOUT_MAX
        self._chores_changed = threading.Event()
        threading.Thread(target=self._do_chores, name="chores", daemon=True).start()
        for _ in range(threads):
            threading.Thread(target=self._work, name="worker", daemon=True).start()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            self._settle()
            while self._sleepers and self._ready.count > self._alarm.qsize():
                self._sleepers -= 1
                self._alarm.put(None)
            if self.is_shared and self._ready.count and len(self._running) >= self._threads:
                self._relieve()
            if (self._starved or self._pool.pooled) and self._chore_period() < self._planned_period:
                self._chores_changed.set()
        finally:
            self._lock.release()
        self._flush_replies()

    def submit(self, stream: Stream, task: Task) -> None:
        """Nothing runs before the block ends. By then a batch's frees are known, so each
        intermediate result goes as soon as its last reader has run."""
        self._submitted.append((stream, task))

    def can_spare(self, account: Account, nbytes: int) -> bool:
        """Says whether all queued work would fit, even without this much memory."""
        return self._queued_bytes + nbytes <= self._room_for(account)

    def fail(self, stream: Stream, error: Failure) -> None:
        """Fails the stream for good, unless it has failed before, and skips its queued work."""
        self.admit()
        self._mark_failed(stream, error)
        if stream in self._running:
            _first_launch(stream).interrupt()
        self._advance(stream)

    def finish(self, outcome: Outcome, error: Failure | None) -> None:
        outcome.done, outcome.error = True, error
        if outcome.waiters:
            self._due.extend(outcome.waiters)
            outcome.waiters = ()

    def when_done(self, outcome: Outcome, callback: Callable[[], None]) -> None:
        if outcome.done:
            callback()
        elif outcome.waiters:
            outcome.waiters.append(callback)
        else:
            outcome.waiters = [callback]

    def admit(self) -> None:
        """Runs or queues what has been submitted, without waiting for the block to end."""
        while self._submitted:
            stream, task = self._submitted.popleft()
            if stream.queue or not (isinstance(task, Launch) and self._run_at_once(stream, task)):
                stream.queue.append(task)
                stream.owner.add_backlog(task.weight)
                if isinstance(task, Launch):
                    self._queued_bytes += task.routine.bytes_needed
                if len(stream.queue) == 1:
                    self.busy.add(stream)
                    self._advance(stream)

    def _run_at_once(self, stream: Stream, launch: Launch) -> bool:
        """Runs a tiny launch of an idle stream on the caller's thread, if nothing is in its way."""
        if not launch.routine.is_tiny or stream.error is not None:
            return False
        for need in launch.needs:
            if not need.done or need.error is not None:
                return False
        try:
            launch.take_memory(stream.owner.account)
        except (ResourceExhausted, MemoryError):
            return False
        if self.recorders:
            started, error = time.monotonic(), launch.run()
            self._record(stream, launch, started)
        else:
            error = launch.run()
        if error is not None:
            self._mark_failed(stream, error)
            launch.drop_memory()
        for result in launch.results:
            result.done = True
            if result.waiters or error:
                self.finish(result, error)
        return True

    def _advance(self, stream: Stream, keeps_turn: bool = False) -> None:
        """Retires the tasks that need no thread, up to one that must wait or run."""
        while stream.queue and stream not in self._running:
            task = stream.queue[0]
            for need in task.needs if stream.error is None else ():
                if not need.done:
                    self.when_done(need, partial(self._advance, stream))
                    return
                if need.error is not None:
                    self._mark_failed(stream, need.error)
                    break
            if isinstance(task, Launch) and stream.error is None:
                stream.keeps_turn = keeps_turn
                if not keeps_turn:
                    stream.turn = next(self._arrivals)
                self._ready.add(stream)
                return
            self._retire(stream, stream.error)

    def _room_for(self, account: Account) -> float:
        return min(self._pool.limit - self._pool.in_use, account.limit - account.in_use)

    def _record(self, stream: Stream, launch: Launch, started: float) -> None:
        for recorder in self.recorders:
            recorder.add(stream, launch, started, time.monotonic())

    def _mark_failed(self, stream: Stream, error: Failure) -> None:
        if stream.error is None:
            stream.error = error
            stream.owner.report_failure(stream.handle, error)

    def _retire(self, stream: Stream, error: Failure | None) -> None:
        task = stream.queue.popleft()
        if isinstance(task, Launch):
            self._queued_bytes -= task.routine.bytes_needed
            if error is not None:
                task.drop_memory()
        for result in task.results:
            if type(result) is Event:
                result.completed_ns = time.monotonic_ns()
            self.finish(result, error)
        stream.owner.add_backlog(-task.weight)
        if not stream.queue:
            self.busy.remove(stream)

    def _settle(self) -> None:
        if self._submitted:
            self.admit()
        while self._due:
            self._due.popleft()()
        self._pool.collect()

    def _retry_starved(self) -> None:
        while self._starved:
            self._ready.add(self._starved.pop(0))

    def _chore_period(self) -> float:
        if self._starved:
            return _RETRY_SECONDS
        return _POOL_IDLE_SECONDS if self._pool.pooled else threading.TIMEOUT_MAX

    def _do_chores(self) -> None:
        """Sleeps for good while no stream is starved and the pool is empty."""
        while True:
            self._chores_changed.wait(self._planned_period)
            with self:
                self._chores_changed.clear()
                idle = self._pool.trim(time.monotonic() - _POOL_IDLE_SECONDS)
                self._planned_period = self._chore_period()
                self._retry_starved()
                is_at_rest = bool(idle) and not (self._pool.pooled or self.busy)
            del idle  # Without the lock, because a card frees memory only between kernels.
            if is_at_rest:
                return_freed_memory()

    def _work(self) -> None:
        stream: Stream | None = None
        error: Failure | None = None
        while True:
            with self:
                if stream is not None:
                    self._end_launch(stream, error)
                stream = self._start_launch()
                self._sleepers += stream is None
            if stream is None:
                self._alarm.get()
            else:
                error = _first_launch(stream).run(stream.device_queue)

    def _relieve(self) -> None:
        """An op cannot be cut short, so an identity that has no thread gets one more."""

        def run(stream: Stream) -> None:
            error = _first_launch(stream).run(stream.device_queue)
            with self:
                self._end_launch(stream, error)

        for account in self._ready.accounts() - {each.owner.account for each in self._running}:
            if stream := self._start_launch(account):
                self._relief.submit(run, stream)

    def _start_launch(self, of: Account | None = None) -> Stream | None:
        while stream := self._ready.pop(of):
            if stream.error is None and self._take_memory(stream):
                self._running[stream] = time.monotonic()
                return stream
        return None

    def _end_launch(self, stream: Stream, error: Failure | None) -> None:
        started, launch = self._running.pop(stream), _first_launch(stream)
        stream.owner.charge(time.monotonic() - started)
        self._record(stream, launch, started)
        if error is not None:
            self._mark_failed(stream, error)
        # If every stream took this much before any went on, their intermediates would not fit.
        crowd = launch.bytes_needed * len(self.busy)
        if not launch.is_unfinished:
            self._retire(stream, error and stream.error)
        del launch  # Its operands may be the memory that others wait for.
        self._advance(stream, keeps_turn=crowd > self._room_for(stream.owner.account))
        self._settle()
        self.last_progress = time.monotonic()
        self._retry_starved()

    def _take_memory(self, stream: Stream) -> bool:
        launch, account = _first_launch(stream), stream.owner.account
        try:
            stream.queue_on(self._driver)
            launch.take_memory(account)
        except (ResourceExhausted, MemoryError) as shortage:
            could_fit = launch.bytes_needed <= min(self._pool.limit, account.limit)
            is_own = launch.bytes_needed > account.limit - account.in_use
            if could_fit and stream.starved_since is None:
                self.on_shortage(account, is_own)
            if could_fit and self._may_wait_for_memory(stream, is_own):
                self._starved.append(stream)
            else:
                self.fail(stream, describe_failure(shortage))
            return False
        stream.starved_since = None
        return True

    def _may_wait_for_memory(self, stream: Stream, is_for_quota: bool) -> bool:
        """Other work may free some, and so may a free that a client has yet to send."""
        now = time.monotonic()
        since = stream.starved_since = stream.starved_since or now
        earlier = {x.owner.account for x, started in self._running.items() if started <= since}
        if stream.owner.account in earlier:
            return True
        if earlier and not is_for_quota:
            return now - since < _OTHERS_SECONDS
        is_active = self._running or now - max(since, self.last_progress) < _GRACE_SECONDS
        return bool(is_active or self._ready.count) and now - since < _PATIENCE_SECONDS


def _first_launch(stream: Stream) -> Launch:
    launch = stream.queue[0]
    assert isinstance(launch, Launch)
    return launch
