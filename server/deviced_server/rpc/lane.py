"""Serves the same-host lane, which lane.proto describes."""

import asyncio
import contextlib
import io
import socket
import struct
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import Message

from deviced.common import limits
from deviced.common.errors import Error, InvalidArgument
from deviced.common.lane import SIZE, frame
from deviced.v1.lane_pb2 import LaneRequest, LaneResponse
from deviced.v1.queue_pb2 import AttachRequest, AttachResponse, Notice
from deviced_server.core.runtime import Runtime
from deviced_server.rpc.handlers import encode, parse
from deviced_server.rpc.queue import QueueService

M = TypeVar("M", bound=Message)

_READ_AHEAD_BYTES = 1 * limits.MIB
_ACCEPT_RETRY_SECONDS = 0.1
_HANG_UP_CHECK_SECONDS = 0.1


class Lane:
    def __init__(self, runtime: Runtime, queue: QueueService, listener: socket.socket) -> None:
        self._runtime = runtime
        self._queue = queue
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._connections: set[asyncio.Task[None]] = set()
        self._accepting = asyncio.create_task(self._accept())

    async def stop(self, grace: float) -> None:
        Path(self._listener.getsockname()).unlink(missing_ok=True)
        self._accepting.cancel()
        await asyncio.wait([self._accepting, *self._connections], timeout=grace)
        for connection in self._connections:
            connection.cancel()
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await self._loop.sock_accept(self._listener)
            except OSError:  # Out of descriptors, for now.
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            task = asyncio.create_task(self._serve(connection))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)

    async def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(ConnectionError, EOFError):
            try:
                size = _checked_size(await self._receive(connection, SIZE.size))
                request = parse(LaneRequest, await self._receive(connection, size))
                if request.attach:
                    return await self._attach(connection)
                last = LaneResponse(is_last=True)
                if request.ticket:
                    last.ticket = self._runtime.identities.ticket_for(_user_at(connection))
                else:
                    await self._share(connection, request)
            except Error as error:
                last = LaneResponse(is_last=True, error=error.to_proto())
            return await self._loop.sock_sendall(connection, frame(last.SerializeToString()))

    async def _receive(self, connection: socket.socket, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (part := await self._loop.sock_recv(connection, size - len(data))):
                raise EOFError
            data += part
        return data

    async def _share(self, connection: socket.socket, request: LaneRequest) -> None:
        async with self._runtime.tenancy(request.scope) as tenancy:
            if request.HasField("region"):
                memfd = await tenancy.new_region(request.region.region, request.region.size_bytes)
                try:
                    await self._send(connection, LaneResponse(), memfd)
                except ConnectionError:  # The client gave up, and its free may have come too soon.
                    tenancy.free([request.region.region])
                    raise
            elif request.HasField("views"):
                reader, views = tenancy.lease.identity, request.views
                containers, container = tenancy.executor.readable(reader, views.container)
                for name, array in containers.arrays(container, views.names).items():
                    memfd = await tenancy.executor.share(array)
                    await self._send(connection, LaneResponse(name=name, spec=array.spec), memfd)
            else:
                raise InvalidArgument("the lane request is empty", "MALFORMED_MESSAGE")

    async def _send(self, connection: socket.socket, response: Message, memfd: io.FileIO) -> None:
        data = frame(response.SerializeToString())
        with memfd:
            while True:
                try:
                    sent = socket.send_fds(connection, [data], [memfd.fileno()])
                    break
                except BlockingIOError:
                    await self._writable(connection)
        await self._loop.sock_sendall(connection, data[sent:])

    async def _writable(self, connection: socket.socket) -> None:
        ready = asyncio.Event()
        self._loop.add_writer(connection, ready.set)
        try:
            await ready.wait()
        finally:
            self._loop.remove_writer(connection)

    async def _attach(self, connection: socket.socket) -> None:
        serving = asyncio.current_task()
        assert serving is not None
        own = connection.dup()
        transport, call = await self._loop.create_unix_connection(
            lambda: _Call(serving, own), sock=own
        )
        try:
            await self._queue.Attach(call, call.send)
        except Error as error:
            await call.send(AttachResponse(notices=[Notice(ending=error.to_proto())]))
        finally:
            transport.close()


class _Call(asyncio.Protocol, AsyncIterator[AttachRequest]):
    """An Attach call's messages. The task that serves it is cancelled when its client hangs up."""

    _transport: asyncio.Transport

    def __init__(self, serving: "asyncio.Task[None]", connection: socket.socket) -> None:
        self._serving = serving
        self._connection = connection
        self._received = bytearray()
        self._arrival: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    async def __anext__(self) -> AttachRequest:
        received = self._received
        while len(received) < SIZE.size or len(received) < (
            end := SIZE.size + _checked_size(received)
        ):
            if not self._transport.is_reading():
                self._transport.resume_reading()
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        data = received[SIZE.size : end]
        del received[:end]
        return parse(AttachRequest, bytes(data))

    async def send(self, response: AttachResponse | bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(encode(response)))
        if not self._writable.is_set():
            await self._writable.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)
        elif len(self._received) > _READ_AHEAD_BYTES:
            self._transport.pause_reading()
            self._watch_for_hang_up()

    def _watch_for_hang_up(self) -> None:
        """A transport that is not reading does not see its peer die."""
        if self._transport.is_closing() or self._transport.is_reading():
            return
        try:
            self._connection.send(b"")
        except BrokenPipeError:
            self._transport.abort()
        asyncio.get_running_loop().call_later(_HANG_UP_CHECK_SECONDS, self._watch_for_hang_up)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._serving.cancel()


def _user_at(connection: socket.socket) -> int:
    credentials = struct.Struct("iII")  # The process, user and group.
    told = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return int(credentials.unpack(told)[1])


def _checked_size(header: bytes | bytearray) -> int:
    size: int = SIZE.unpack_from(header)[0]
    limits.check_count("bytes in a message", size, limits.MAX_MESSAGE_BYTES)
    return size
