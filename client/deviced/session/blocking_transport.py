"""Waits by blocking the calling thread, over gRPC's blocking API."""

import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Literal, TypeVar

import grpc

from deviced.session.endpoint import Endpoint
from deviced.session.outbox import FREE_DELAY_SECONDS
from deviced.session.promise import Promise
from deviced.session.transport import Responses, Transport
from deviced.v1.queue_pb2 import AttachRequest

T = TypeVar("T")


class BlockingTransport(Transport):
    blocks = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, grpc)
        # SimpleQueue.put is the one way to wake a thread that is safe inside `__del__`.
        self._signals: SimpleQueue[Literal["send", "flush later", "hang up"]] = SimpleQueue()

    def drive(self, steps: Coroutine[Any, Any, T]) -> T:
        try:
            steps.send(None)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        steps.close()
        raise TypeError("the blocking client cannot await; use deviced.aio")

    def start(self, steps: Coroutine[Any, Any, None]) -> None:
        self.drive(steps)

    async def call(self, method: Callable[..., T], request: Any, **options: Any) -> T:
        try:
            return method(request, metadata=self._metadata, **options)
        except grpc.RpcError as failure:
            raise self.endpoint.explain(failure) from None

    @contextlib.contextmanager
    def responses(
        self, method: "grpc.UnaryStreamMultiCallable[Any, T]", request: Any, timeout: float | None
    ) -> Iterator[Responses[T]]:
        call = method(request, metadata=self._metadata, timeout=timeout)

        async def read() -> T | None:
            try:
                return next(call, None)
            except grpc.RpcError as failure:
                raise self.endpoint.explain(failure) from None

        try:
            yield read
        finally:
            call.cancel()

    async def wait(self, promise: Promise, timeout: float | None) -> None:
        gate = threading.Lock()
        gate.acquire()
        promise.wakers.append(gate.release)
        if promise.answer is None:
            seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
            gate.acquire(timeout=seconds)

    def attach(self, lease_id: str) -> None:
        call = self.stubs.queue.Attach(self._requests(lease_id), metadata=self._metadata)
        threading.Thread(target=self._receive, args=[call], name="deviced", daemon=True).start()

    def wake(self) -> None:
        self._signals.put("send")

    def flush_later(self) -> None:
        self._signals.put("flush later")

    def hang_up(self) -> None:
        self._signals.put("hang up")

    async def close(self) -> None:
        self.hang_up()
        self.channel.close()

    def _requests(self, lease_id: str) -> Iterator[AttachRequest]:
        """gRPC draws on this from a thread of its own."""
        yield AttachRequest(lease_id=lease_id)
        flush_at: float | None = None
        while True:
            try:
                seconds = None if flush_at is None else max(flush_at - time.monotonic(), 0)
                signal = self._signals.get(timeout=seconds)
            except Empty:
                flush_at = None
                self.outbox.flush()
                continue
            if signal == "hang up":
                return
            if signal == "flush later":
                flush_at = time.monotonic() + FREE_DELAY_SECONDS
            else:
                yield from iter(self.outbox.take, None)

    def _receive(self, call: Any) -> None:
        try:
            for response in call:
                self.outbox.receive(response)
            self._detached(None)
        except grpc.RpcError as failure:
            self._detached(failure)
        self.hang_up()
