"""One lease on one server. Every object that a client hands out keeps it alive."""

import contextlib
import itertools
import os
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import grpc

from deviced.common.address import UnixAddress
from deviced.common.errors import Error, FailedPrecondition, LeaseExpired, Unavailable
from deviced.session import deadline
from deviced.session.lane import Lane
from deviced.session.promise import Promise
from deviced.session.queue import Queue
from deviced.session.transport import Responses, Transport
from deviced.v1 import error_pb2, lease_pb2
from deviced.v1.queue_pb2 import Answer

T = TypeVar("T")

_CLOSE_SECONDS = 5

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_inherited: "list[Session]" = []


class Session:
    def __init__(self, transport: Transport, lease: lease_pb2.CreateLeaseResponse) -> None:
        self.transport = transport
        self.stubs = transport.stubs
        self.outbox = transport.outbox
        self.drive = transport.drive
        self.lease_id = lease.lease_id
        self.client_id = lease.client_id
        self.new_handle = itertools.count(1).__next__
        self.lane: Lane | None = None
        self._lane_socket: socket.socket | None = None
        self._refusal: error_pb2.Error | None = None  # Set once no call may be made.
        self._hang_up = weakref.finalize(self, transport.hang_up)
        _sessions.add(self)

    @classmethod
    async def open(cls, transport: Transport, wanted: lease_pb2.CreateLeaseRequest) -> Self:
        try:
            with transport.endpoint.reaching():
                return await cls._open(transport, wanted)
        except BaseException:
            await transport.close()
            raise

    @classmethod
    async def _open(cls, transport: Transport, wanted: lease_pb2.CreateLeaseRequest) -> Self:
        address, leases = transport.endpoint.address, transport.stubs.leases
        lane = Lane(address.lane_path) if isinstance(address, UnixAddress) else None
        lease = await transport.call(leases.CreateLease, wanted)
        if lease.offers_ticket and lane and (ticket := await transport.offload(lane.ticket)):
            closing = lease_pb2.CloseLeaseRequest(lease_id=lease.lease_id)
            await transport.call(leases.CloseLease, closing)
            transport.metadata = (("authorization", f"Bearer {ticket}"),)
            lease = await transport.call(leases.CreateLease, wanted)
        session = cls(transport, lease)
        if lane is None:
            transport.resume_seconds, transport.outbox.sent = lease.timeout_seconds, deque()
        await session._attach(lane if lease.has_lane else None)
        await session.answer(transport.outbox.attached)
        return session

    @property
    def is_closed(self) -> bool:
        return self._refusal is not None

    def is_ready(self) -> bool:
        """Says whether it has its lease and its connection, as far as is known."""
        self.transport.poll()
        return self.outbox.failure is None and self.outbox.attached.answer is not None

    async def call(self, method: Callable[..., T], request: Any, on: Queue | None = None) -> T:
        """`on` is the queue of the executor whose state the call needs, if it needs any."""
        await self.until_attached(on)
        try:
            return await self.transport.call(method, request)
        except Error as error:
            raise self._explain(error, on) from None

    async def until_attached(self, on: Queue | None) -> None:
        if self.outbox.attached.answer is None:
            await self.wait(self.outbox.attached)
        self.check_usable(on)

    @contextlib.contextmanager
    def responses(
        self,
        method: "grpc.UnaryStreamMultiCallable[Any, T]",
        request: Any,
        on: Queue | None = None,
    ) -> Iterator[Responses[T]]:
        self.check_usable(on)
        with self.transport.responses(method, request) as read:

            async def read_explained() -> T | None:
                try:
                    return await read()
                except Error as error:
                    raise self._explain(error, on) from None

            yield read_explained

    async def pages(
        self, method: Callable[..., T], request: Any, on: Queue | None = None
    ) -> list[T]:
        pages: list[Any] = [await self.call(method, request, on)]
        while pages[-1].next_page_token:
            request.page_token = pages[-1].next_page_token
            pages.append(await self.call(method, request, on))
        return pages

    async def offload(self, blocking_call: Callable[[], T], on: Queue) -> T:
        self.check_usable(on)
        try:
            return await self.transport.offload(blocking_call)
        except Error as error:
            raise self._explain(error, on) from None

    async def wait(self, promise: Promise) -> None:
        await self.transport.wait(promise, seconds := deadline.left())
        if promise.answer is None:
            raise deadline.passed(seconds)

    async def answer(self, promise: Promise, timeout: float | None = None) -> Answer:
        await self.transport.wait(promise, timeout := deadline.left(timeout))
        if promise.answer is None:
            raise deadline.passed(timeout)
        if promise.answer.HasField("error"):
            raise Error.from_proto(promise.answer.error)
        return promise.answer

    async def close(self) -> bool:
        """Says whether it was this call that closed it."""
        if self._refusal is not None:
            return False
        self._refuse(FailedPrecondition("the client has been closed", "CLOSED"))
        try:
            # If it fails, the lease has ended already, or soon will.
            with contextlib.suppress(Error), deadline.timeout(_CLOSE_SECONDS):
                request = lease_pb2.CloseLeaseRequest(lease_id=self.lease_id)
                await self.transport.call(self.stubs.leases.CloseLease, request)
        finally:
            await self.transport.close()
        return True

    async def _attach(self, lane: Lane | None) -> None:
        if lane is not None:
            self._lane_socket = lane.attach(self.lease_id)
            self.lane = lane if self._lane_socket else None
        await self.transport.attach(self.lease_id, self._lane_socket)

    def check_usable(self, on: Queue | None = None) -> None:
        if self._refusal is not None:
            raise Error.from_proto(self._refusal)
        if on is not None:
            on.check_alive()

    def _explain(self, error: Error, on: Queue | None) -> Error:
        """Puts the cause in place of its symptom."""
        if self._refusal is not None:
            return Error.from_proto(self._refusal)
        self.transport.poll()
        if on is not None and error.reason == "UNAVAILABLE" and self.outbox.sent is not None:
            return Unavailable("the connection dropped during this call; the lease may resume")
        if on is not None and error.reason in ("UNAVAILABLE", "UNKNOWN_EXECUTOR"):
            return LeaseExpired(f"the connection to the server was lost ({error})")
        return error

    def _refuse(self, error: Error) -> None:
        self._refusal = error.to_proto()
        self._hang_up.detach()
        self.outbox.fail(error)


def _disown_sessions() -> None:
    """In a forked child, the parent's connections must be neither used nor closed."""
    for session in _sessions:
        session.outbox.lock = threading.Lock()  # Its holder may not exist here.
        session._refuse(
            FailedPrecondition("this client was made before a fork; connect again here", "FORKED")
        )
        _inherited.append(session)
        if session._lane_socket is not None:
            session._lane_socket.close()  # Or the parent's lease would outlive the parent.


if os.name == "posix":
    os.register_at_fork(after_in_child=_disown_sessions)
