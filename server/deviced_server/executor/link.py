"""The server's end of its link to one executor process."""

import asyncio
import itertools
import socket
import subprocess
import weakref
from collections.abc import Callable, Generator
from typing import Any, Self, cast

from deviced.common.errors import DeviceLost, Error, Unavailable
from deviced.v1 import device_pb2, error_pb2
from deviced_server.executor.frames import HEADER, frame
from deviced_server.executor.link_pb2 import Call, Reply
from deviced_server.executor.process import describe_exit, spawn_executor

OnReply = Callable[[Reply, bytes], None]

_OPENING_SECONDS = 60


class PendingReply:
    """Awaiting it gives the reply or raises its error. Dropping it is harmless."""

    def __init__(self) -> None:
        self.payload = b""
        self._reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

    def __call__(self, reply: Reply, payload: bytes) -> None:
        if not self._reply.cancelled():
            self.payload = payload
            self._reply.set_result(reply)

    def __await__(self) -> Generator[Any, None, Reply]:
        reply = yield from self._reply.__await__()
        if reply.HasField("error"):
            raise Error.from_proto(reply.error)
        return reply


class Pin:
    """Keeps one thing alive in the executor, until `release` or the end of its last reference."""

    def __init__(self, number: int, unpin: Callable[[int], None]) -> None:
        self.number = number
        self.release = weakref.finalize(self, unpin, number)


class Link(asyncio.Protocol):
    """Calls reach the executor in the order sent, and each gets a reply, even if it dies."""

    _transport: asyncio.Transport

    def __init__(self, device: str, process: subprocess.Popen[bytes]) -> None:
        self.pid = process.pid
        self.loss: error_pb2.Error | None = None
        self.on_news: Callable[[Reply], None] = lambda news: None
        self.on_loss: Callable[[error_pb2.Error], None] = lambda loss: None
        self._device = device
        self._process = process
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._awaited: dict[int, OnReply] = {}
        self._received = bytearray()
        self._writable = asyncio.Event()
        self._writable.set()
        self._reaped = asyncio.Event()

    @classmethod
    async def open(cls, device: device_pb2.Device) -> Self:
        """Starts an executor process, and waits until it has opened the device."""
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                link = cls(device.name, spawn_executor(theirs))
                connection = socket.socket(fileno=ours.detach())
            await link._loop.create_unix_connection(lambda: link, sock=connection)
            timer = link._loop.call_later(_OPENING_SECONDS, link._lose, "took too long to start")
            try:
                await link.ask(Call(open=device))
            finally:
                timer.cancel()
        except (OSError, DeviceLost) as failure:
            raise Unavailable(f"cannot open {device.name}: {failure}", "OPEN_FAILED") from None
        return link

    def send(self, call: Call, on_reply: OnReply | None = None, payload: bytes = b"") -> None:
        if self.loss is not None:
            if on_reply is not None:
                on_reply(Reply(error=self.loss), b"")
            return
        if on_reply is not None:
            call.id = next(self._numbers)
            self._awaited[call.id] = on_reply
        self._transport.write(frame(call, len(payload)))
        if payload:
            self._transport.write(payload)

    def ask(self, call: Call) -> PendingReply:
        """Sends at once, so the call keeps its place even if the caller awaits it later."""
        self.send(call, pending := PendingReply())
        return pending

    async def drain(self) -> None:
        """Waits while the executor is behind with reading."""
        await self._writable.wait()

    def new_pin(self) -> Pin:
        return Pin(next(self._numbers), self._unpin)

    def check_alive(self) -> None:
        if self.loss is not None:
            raise Error.from_proto(self.loss)

    async def close(self, cause: str) -> None:
        self._lose(cause)
        await self._reaped.wait()

    def _unpin(self, number: int) -> None:
        if self.loss is None:  # The garbage collector may call this from any thread.
            self._loop.call_soon_threadsafe(self.send, Call(unpin=number))

    def _lose(self, cause: str) -> None:
        if self.loss is None:
            self._process.kill()
            self.loss = DeviceLost(
                f"the executor of {self._device} (pid {self.pid}) {cause}; "
                "get_or_create_executor opens a new one",
                device=self._device,
            ).to_proto()
            self.on_loss(self.loss)
            self._writable.set()
            while self._awaited:
                self._awaited.popitem()[1](Reply(error=self.loss), b"")

    # asyncio.Protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= HEADER.size and self.loss is None:
            message_bytes, payload_bytes = HEADER.unpack_from(received)
            message_end = HEADER.size + message_bytes
            if len(received) < message_end + payload_bytes:
                break
            with memoryview(received) as view:
                reply = Reply.FromString(bytes(view[HEADER.size : message_end]))
                payload = bytes(view[message_end : message_end + payload_bytes])
            del received[: message_end + payload_bytes]
            if reply.id:
                self._awaited.pop(reply.id)(reply, payload)
            else:
                self.on_news(reply)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        # The socket closes last of all when a process ends, so this wait is brief.
        self._process.kill()
        self._lose(describe_exit(self._process.wait()))
        self._reaped.set()
