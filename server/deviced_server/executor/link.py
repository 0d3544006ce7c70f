"""The server's end of its link to one executor process."""

import asyncio
import contextlib
import io
import itertools
import os
import socket
import subprocess
import weakref
from array import array
from collections.abc import Callable
from typing import Self

from deviced.common.errors import DeviceLost, Error, ResourceExhausted, Unavailable
from deviced.v1 import error_pb2
from deviced_server.executor.chunk_mover import ChunkMover
from deviced_server.executor.frames import HEADER, PLAIN, frame
from deviced_server.executor.link_pb2 import Call, Open, Reply
from deviced_server.executor.process import describe_exit, spawn
from deviced_server.executor.replies import OnReply, PendingReply
from deviced_server.executor.staging import Staging, new_staging

_OPENING_SECONDS = 60


class Pin:
    """Keeps one thing alive in the executor, until `release` or the end of its last reference."""

    def __init__(self, number: int, unpin: Callable[[int], None]) -> None:
        self.number = number
        self.release = weakref.finalize(self, unpin, number)


class Link(asyncio.Protocol):
    """Calls reach the executor in the order sent, and each gets a reply, even if it dies."""

    _transport: asyncio.Transport
    _memfds: socket.socket

    def __init__(
        self, device: str, is_sandbox: bool, process: subprocess.Popen[bytes], staging: Staging
    ) -> None:
        self.chunks = ChunkMover(self, staging.slots)
        self._staging = staging
        self.pid = process.pid
        self.loss: error_pb2.Error | None = None
        self.was_closed = False
        self.on_news: Callable[[int, Reply], None] = lambda client, news: None
        self.on_loss: Callable[[error_pb2.Error], None] = lambda loss: None
        self._device = device
        self._kind = "sandbox" if is_sandbox else "executor"
        self._process = process
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._awaited: dict[int, OnReply] = {}
        self._parts: list[bytes] = []  # Of a frame that has not come whole.
        self._missing = 0
        self.writable = asyncio.Event()  # Clear while the executor is behind with reading.
        self.writable.set()
        self._reaped = asyncio.Event()

    @classmethod
    async def open(cls, opening: Open) -> Self:
        """Starts an executor process, and waits until it has opened the device."""
        device = opening.device
        try:
            # A socket for each direction: on a shared one, reading a reply would wake the
            # executor for nothing. A third passes memfds, which asyncio's transports cannot.
            with contextlib.ExitStack() as unused:
                pairs = [list(map(unused.enter_context, socket.socketpair())) for _ in range(3)]
                unused.callback(os.close, staging := new_staging())
                mapped = Staging(staging)
                ends = (theirs.fileno() for _, theirs in pairs)
                process = spawn("deviced_server.executor", staging, *ends)
                link = cls(device.name, opening.sandbox, process, mapped)
                calls, replies, link._memfds = (
                    socket.socket(fileno=ours.detach()) for ours, _ in pairs
                )
            link._transport, _ = await link._loop.create_unix_connection(lambda: link, sock=calls)
            await link._loop.create_unix_connection(lambda: link, sock=replies)
            timer = link._loop.call_later(_OPENING_SECONDS, link._lose, "took too long to start")
            try:
                await link.ask(Call(open=opening))
            finally:
                timer.cancel()
        except (OSError, DeviceLost) as failure:
            raise Unavailable(f"cannot open {device.name}: {failure}", "OPEN_FAILED") from None
        return link

    def send(self, call: Call, client: int = 0, on_reply: OnReply | None = None) -> None:
        self._write(call.SerializeToString(), b"", PLAIN, client, on_reply)

    def ask(self, call: Call, client: int = 0) -> PendingReply:
        """Sends at once, so the call keeps its place even if the caller awaits it later."""
        self.send(call, client, pending := PendingReply())
        return pending

    def send_batch(
        self, batch: bytes, pins: list[int], kind: int, client: int, on_reply: OnReply | None
    ) -> None:
        self._write(batch, array("Q", pins).tobytes(), kind, client, on_reply)

    def new_pin(self) -> Pin:
        return Pin(next(self._numbers), self._unpin)

    def check_alive(self) -> None:
        if self.loss is not None:
            raise Error.from_proto(self.loss)

    async def close(self, cause: str) -> None:
        self.was_closed = True
        self._lose(cause)
        await self._reaped.wait()

    def _write(
        self,
        message: bytes,
        payload: bytes,
        kind: int,
        client: int,
        on_reply: OnReply | None,
    ) -> None:
        if self.loss is not None:
            if on_reply is not None:
                on_reply(Reply(error=self.loss), b"")
            return
        call_id = 0
        if on_reply is not None:
            self._awaited[call_id := next(self._numbers)] = on_reply
        # With the executor gone, a write fails here before `connection_lost` has said why.
        if not self._transport.is_closing():
            self._transport.write(frame(message, payload, kind, call_id, client))

    def _receive_memfd(self, reply: Reply, on_reply: OnReply) -> None:
        """It was sent before its reply, so this never waits."""
        assert isinstance(on_reply, PendingReply)
        if descriptors := socket.recv_fds(self._memfds, 1, 1)[1]:
            on_reply.memfd = io.FileIO(descriptors[0])
        else:
            reply.error.CopyFrom(ResourceExhausted("the server has too many open files").to_proto())

    def _unpin(self, number: int) -> None:
        if self.loss is None:  # The garbage collector may call this from any thread.
            self._loop.call_soon_threadsafe(self.send, Call(unpin=number))

    def _lose(self, cause: str) -> None:
        if self.loss is None:
            self._process.kill()
            self.loss = DeviceLost(
                f"the {self._kind} of {self._device} (pid {self.pid}) {cause}",
                device=self._device,
            ).to_proto()
            self.on_loss(self.loss)
            self.writable.set()
            while self._awaited:
                self._awaited.popitem()[1](Reply(error=self.loss), b"")

    # asyncio.Protocol

    def data_received(self, data: bytes) -> None:
        if self._parts:
            self._parts.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return
            data = b"".join(self._parts)
            self._parts.clear()
        start = 0
        while start < len(data) and self.loss is None:
            end = body = start + HEADER.size
            if end <= len(data):
                message_bytes, payload_bytes, _, call_id, client = HEADER.unpack_from(data, start)
                end += message_bytes + payload_bytes
            if end > len(data):
                self._parts.append(data[start:])
                self._missing = end - len(data)
                return
            reply = (
                Reply.FromString(data[body : body + message_bytes]) if message_bytes else Reply()
            )
            if call_id:
                on_reply = self._awaited.pop(call_id)
                if message_bytes and reply.has_memfd:
                    self._receive_memfd(reply, on_reply)
                on_reply(reply, data[end - payload_bytes : end])
            else:
                self.on_news(client, reply)
            start = end

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        # The socket closes last of all when a process ends, so this wait is brief.
        self._process.kill()
        self._lose(f"{describe_exit(self._process.wait())} {self._staging.note}".strip())
        self._memfds.close()
        self._staging.close()
        self._reaped.set()
