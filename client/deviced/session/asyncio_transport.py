"""Waits by suspending the calling task, over grpc.aio."""

import asyncio
import contextlib
import contextvars
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

import grpc

from deviced.common.errors import Cancelled, Error
from deviced.common.lane import frame
from deviced.session import deadline
from deviced.session.blocking_transport import run_to_end
from deviced.session.endpoint import Channel
from deviced.session.lane import deliver
from deviced.session.outbox import FREE_DELAY_SECONDS, Outbox
from deviced.session.promise import Promise
from deviced.session.threads import abandonable
from deviced.session.transport import RESUME_PAUSE_SECONDS, Responses, Transport

T = TypeVar("T")

_BACKGROUND_CALLS = 4


class AsyncioTransport(Transport):
    """Waiting belongs to the loop that connected. Any thread may queue."""

    blocks = False
    api = grpc.aio

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._has_work = asyncio.Event()
        # In order, and a few at a time: the server buffers a window of each upload that waits.
        self._background_slots = asyncio.Semaphore(_BACKGROUND_CALLS)
        self._send_soon = self._has_work.set
        self._send_now: Callable[[], None] = lambda: None  # gRPC can send only from a task.
        self._lane: asyncio.Transport | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @staticmethod
    async def gather(jobs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        return await asyncio.gather(*jobs)

    @staticmethod
    def as_requests(requests: AsyncIterator[T]) -> AsyncIterator[T]:
        return requests

    @staticmethod
    def drive(steps: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        return steps

    def start(self, steps: Coroutine[Any, Any, None]) -> None:
        async def quietly() -> None:
            # The server fails the stream too, which is where the caller looks.
            with contextlib.closing(steps), contextlib.suppress(Error):
                async with self._background_slots:
                    await steps

        self._on_loop(lambda: self._spawn(quietly()))

    async def call(self, method: Callable[..., Any], request: Any) -> Any:
        call = method(request, metadata=self.metadata)
        is_upload = isinstance(call, grpc.aio.StreamUnaryCall)
        return await self._in_time(with_servers_status(call) if is_upload else call)

    @contextlib.contextmanager
    def responses(self, method: Any, request: Any) -> Iterator[Responses[Any]]:
        call = method(request, metadata=self.metadata)

        async def read() -> Any:
            response = await self._in_time(call.read())
            return None if response is grpc.aio.EOF else response

        try:
            yield read
        finally:
            call.cancel()

    async def wait(self, promise: Promise, timeout: float | None) -> None:
        self._send_now()
        woken = self._loop.create_future()

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        promise.wakers.append(wake)
        if promise.answer is not None:
            return
        timer = None if timeout is None else self._loop.call_later(timeout, wake)
        try:
            await woken
        finally:
            if timer is not None:
                timer.cancel()

    @staticmethod
    async def sleep(seconds: float) -> None:
        await asyncio.sleep(seconds)

    @staticmethod
    async def offload(blocking_call: Callable[[], T]) -> T:
        return await asyncio.wrap_future(abandonable(blocking_call))

    async def attach(self, lease_id: str, lane: socket.socket | None) -> None:
        if lane is not None:
            protocol = _LaneProtocol(self.outbox, lambda: self._detached(None))
            self._lane, _ = await self._loop.create_unix_connection(lambda: protocol, sock=lane)
            self._send_soon, self._send_now = protocol.send_soon, protocol.send
            return
        self._spawn(self._carry(lease_id))

    def wake(self) -> None:
        self._on_loop(self._send_soon)

    def poll(self) -> None:
        pass

    def hurry(self) -> None:
        if threading.get_ident() == self._thread:
            self._send_now()

    async def give_way(self) -> None:
        await asyncio.sleep(0)

    def flush_later(self) -> None:
        self._soon(lambda: self._loop.call_later(FREE_DELAY_SECONDS, self.outbox.flush))

    def hang_up(self) -> None:
        self._soon(self._stop)

    async def close(self) -> None:
        self._stop()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await super().close()

    async def _in_time(self, outcome: Awaitable[T]) -> T:
        if (seconds := deadline.left()) is None:
            return await self._explained(outcome)
        try:
            async with asyncio.timeout(seconds):
                return await self._explained(outcome)
        except TimeoutError:
            raise deadline.passed(seconds) from None

    async def _explained(self, outcome: Awaitable[T]) -> T:
        try:
            return await outcome
        except grpc.RpcError as failure:
            raise self.endpoint.explain(failure) from None
        except asyncio.CancelledError:
            # gRPC raises this too when its channel is closed, in tasks that nobody cancelled.
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            raise Cancelled("the client was closed during this call") from None

    async def _send(self, call: Any, lease_id: str) -> None:
        # `_attach_once` hears why a write failed.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            attempt = self.outbox.attempt
            await call.write(self._greeting(lease_id))
            while True:
                self._has_work.clear()
                while request := self.outbox.take(attempt):
                    await call.write(request)
                await self._has_work.wait()

    async def _carry(self, lease_id: str) -> None:
        try:
            while self._resumes(await self._attach_once(lease_id)):
                await asyncio.sleep(RESUME_PAUSE_SECONDS)
        finally:
            self._detached(None)
            self.hang_up()

    async def _attach_once(self, lease_id: str) -> grpc.RpcError | None:
        call: Any = self.stubs.queue.Attach(None, metadata=self.metadata)  # type: ignore[arg-type]
        sending = asyncio.create_task(self._send(call, lease_id))
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                self.outbox.receive(response)
        except grpc.RpcError as failure:
            return failure
        finally:
            sending.cancel()
            call.cancel()
        return None

    def _spawn(self, steps: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(steps, context=contextvars.Context())  # With no deadline.
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _stop(self) -> None:
        self._is_hung_up = True
        if self._lane is not None:
            self._lane.abort()
        for task in self._tasks:
            task.cancel()

    def _on_loop(self, action: Callable[[], object]) -> None:
        if threading.get_ident() == self._thread:
            action()
        else:
            self._soon(action)

    def _soon(self, action: Callable[[], object]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(action)


async def with_servers_status(call: Any) -> Any:
    """When the server refuses an upload, a write that fails just after makes gRPC say INTERNAL."""
    refusals = []

    async def note_status() -> None:
        if (code := await call.code()) not in (grpc.StatusCode.OK, grpc.StatusCode.INTERNAL):
            trailers, details = await call.trailing_metadata(), await call.details()
            refusals.append(grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, details))

    call.add_done_callback(lambda _: run_to_end(note_status()))  # A task would come too late.
    try:
        return await call
    except grpc.RpcError as failure:
        raise (*refusals, failure)[0] from None


class _LaneProtocol(asyncio.BufferedProtocol):
    _transport: asyncio.Transport

    def __init__(self, outbox: Outbox, on_end: Callable[[], None]) -> None:
        self._outbox = outbox
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._buffer = memoryview(bytearray(1 << 16))
        self._is_writable = True

    def send_soon(self) -> None:
        self._loop.call_soon(self.send)

    def send(self) -> None:
        while self._is_writable and (request := self._outbox.take(0)):
            self._transport.write(frame(request.SerializeToString()))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._received += self._buffer[:nbytes]
        deliver(self._received, self._outbox.receive)

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        self.send()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_end()
