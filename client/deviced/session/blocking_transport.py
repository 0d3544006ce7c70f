"""Waits by blocking the calling thread, over gRPC's blocking API."""

import contextlib
import itertools
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Literal, TypeVar

import grpc

from deviced.common.errors import Cancelled
from deviced.common.lane import frame
from deviced.session import deadline
from deviced.session.endpoint import Channel
from deviced.session.lane_reader import LaneReader
from deviced.session.outbox import FREE_DELAY_SECONDS
from deviced.session.promise import Promise
from deviced.session.threads import abandonable
from deviced.session.transport import RESUME_PAUSE_SECONDS, Responses, Transport
from deviced.v1.queue_pb2 import AttachRequest

T = TypeVar("T")
_Signals = SimpleQueue[Literal["send", "flush later", "hang up"]]


def run_to_end(steps: Coroutine[Any, Any, T]) -> T:
    try:
        steps.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    steps.close()
    raise TypeError("the blocking client cannot await; use deviced.aio")


class BlockingTransport(Transport):
    blocks = True
    api = grpc

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        # SimpleQueue.put is the one way to wake a thread that is safe inside `__del__`.
        self._signals: _Signals = SimpleQueue()
        self._lane: socket.socket | None = None
        self._reader: LaneReader | None = None

    drive = staticmethod(run_to_end)

    @staticmethod
    async def gather(jobs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        started = [abandonable(partial(run_to_end, each)) for each in jobs]
        return [each.result() for each in started]

    @staticmethod
    def as_requests(requests: AsyncIterator[T]) -> Iterator[T]:
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield run_to_end(requests.__anext__())  # type: ignore[arg-type]

    def start(self, steps: Coroutine[Any, Any, None]) -> None:
        self.drive(steps)

    async def call(self, method: Callable[..., T], request: Any) -> T:
        with self._explaining(seconds := deadline.left()):
            if seconds is None:
                return method(request, metadata=self.metadata)
            pending = method.future(request, metadata=self.metadata)  # type: ignore[attr-defined]
            try:
                return pending.result(seconds)  # type: ignore[no-any-return]
            finally:
                pending.cancel()

    @contextlib.contextmanager
    def responses(
        self, method: "grpc.UnaryStreamMultiCallable[Any, T]", request: Any
    ) -> Iterator[Responses[T]]:
        with self._explaining(None):
            call = method(request, metadata=self.metadata)
        receive: Callable[[], T | None] = partial(next, call, None)

        async def read() -> T | None:
            with self._explaining(seconds := deadline.left()):
                return receive() if seconds is None else abandonable(receive).result(seconds)

        try:
            yield read
        finally:
            call.cancel()

    async def wait(self, promise: Promise, timeout: float | None) -> None:
        if self._reader is not None:
            self._reader.wait(promise, timeout)
            return
        gate = threading.Lock()
        gate.acquire()
        promise.wakers.append(gate.release)
        if promise.answer is None:
            gate.acquire(timeout=-1 if timeout is None else timeout)

    @staticmethod
    async def sleep(seconds: float) -> None:
        time.sleep(seconds)

    @staticmethod
    async def offload(blocking_call: Callable[[], T]) -> T:
        return blocking_call()

    async def attach(self, lease_id: str, lane: socket.socket | None) -> None:
        if lane is None:
            _start(self._carry, lease_id)
        else:
            _start(self._send_on_lane, lane)
            self._reader = LaneReader(lane, self.outbox, partial(self._detached, None))
            self._lane = lane

    def wake(self) -> None:
        self._signals.put("send")

    def poll(self) -> None:
        if self._reader is not None:
            self._reader.poll()

    def hurry(self) -> None:
        time.sleep(0)  # Otherwise the sender waits up to 5 ms for the interpreter.

    async def give_way(self) -> None:
        pass

    def flush_later(self) -> None:
        self._signals.put("flush later")

    def hang_up(self) -> None:
        self._is_hung_up = True
        if self._lane is not None:
            with contextlib.suppress(OSError):
                self._lane.shutdown(socket.SHUT_RDWR)
        self._signals.put("hang up")

    async def close(self) -> None:
        self.hang_up()
        await super().close()

    @contextlib.contextmanager
    def _explaining(self, seconds: float | None) -> Iterator[None]:
        try:
            yield
        except (grpc.FutureTimeoutError, TimeoutError):
            raise deadline.passed(seconds) from None
        except grpc.RpcError as failure:
            raise self.endpoint.explain(failure) from None
        except ValueError:
            if not self._is_hung_up:
                raise
            raise Cancelled("the client was closed during this call") from None

    def _send_on_lane(self, lane: socket.socket) -> None:
        with lane:
            for request in self._requests(self._signals, 0):
                with contextlib.suppress(ConnectionError):  # Whoever waits next hears why.
                    lane.sendall(frame(request.SerializeToString()))

    def _requests(self, signals: _Signals, attempt: int) -> Iterator[AttachRequest]:
        flush_at: float | None = None
        while True:
            try:
                seconds = None if flush_at is None else max(flush_at - time.monotonic(), 0)
                signal = signals.get(timeout=seconds)
            except Empty:
                flush_at = None
                self.outbox.flush()
                continue
            if signal == "hang up":
                return
            if signal == "flush later":
                flush_at = time.monotonic() + FREE_DELAY_SECONDS
            else:
                yield from iter(partial(self.outbox.take, attempt), None)

    def _carry(self, lease_id: str) -> None:
        while self._resumes(self._attach_once(lease_id)):
            # The old call's thread may still be waiting for a signal.
            earlier, self._signals = self._signals, SimpleQueue()
            earlier.put("hang up")
            time.sleep(RESUME_PAUSE_SECONDS)
            self._signals.put("hang up" if self._is_hung_up else "send")
            self.flush_later()
        self.hang_up()

    def _attach_once(self, lease_id: str) -> grpc.RpcError | None:
        """gRPC draws on the requests from a thread of its own."""
        batches = self._requests(self._signals, self.outbox.attempt)
        try:
            requests = itertools.chain([self._greeting(lease_id)], batches)
            for response in self.stubs.queue.Attach(requests, metadata=self.metadata):
                self.outbox.receive(response)
        except grpc.RpcError as failure:
            return failure
        except ValueError:  # The channel has been closed.
            pass
        return None


def _start(work: Callable[[T], None], argument: T) -> None:
    threading.Thread(target=work, args=[argument], name="deviced", daemon=True).start()
