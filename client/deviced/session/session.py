"""One lease on one server. Every object that a client hands out keeps it alive."""

import contextlib
import itertools
import math
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc

from deviced.common import limits
from deviced.common.address import UnixAddress
from deviced.common.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    LeaseExpired,
)
from deviced.session.lane import Lane
from deviced.session.promise import Promise
from deviced.session.queue import Queue
from deviced.session.transport import Responses, Transport
from deviced.v1 import error_pb2, lease_pb2
from deviced.v1.queue_pb2 import Answer

T = TypeVar("T")

_CONNECT_SECONDS = 20
_CLOSE_SECONDS = 5
_FOREVER_SECONDS = 1e8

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
    async def open(
        cls, transport: Transport, name: str | None, wait: float, lease_timeout: float | None
    ) -> Self:
        try:
            name = Path(sys.argv[0]).name if name is None else name
            limits.check_name("a client's name", name)
            lease = await transport.call(
                transport.stubs.leases.CreateLease,
                lease_pb2.CreateLeaseRequest(
                    name=name, pid=os.getpid(), timeout_seconds=lease_timeout or 0
                ),
                wait_for_ready=wait > 0,
                timeout=min(wait, limits.MAX_LEASE_SECONDS) if wait > 0 else _CONNECT_SECONDS,
            )
            session = cls(transport, lease)
            await session._attach(lease.has_lane)
            await session.answer(transport.outbox.attached, _CONNECT_SECONDS)
        except BaseException as failure:
            await transport.close()
            if isinstance(failure, DeadlineExceeded):
                raise transport.endpoint.unreachable(str(failure)) from None
            raise
        return session

    @property
    def is_open(self) -> bool:
        self.transport.poll()
        return self.outbox.failure is None

    async def call(self, method: Callable[..., T], request: Any, on: Queue | None = None) -> T:
        """`on` is the queue of the executor whose state the call needs, if it needs any."""
        self._check_usable(on)
        try:
            return await self.transport.call(method, request)
        except Error as error:
            raise self._explain(error, on) from None

    @contextlib.contextmanager
    def responses(
        self,
        method: "grpc.UnaryStreamMultiCallable[Any, T]",
        request: Any,
        timeout: float | None,
        on: Queue | None = None,
    ) -> Iterator[Responses[T]]:
        self._check_usable(on)
        with self.transport.responses(method, request, _seconds(timeout)) as read:

            async def read_explained() -> T | None:
                try:
                    return await read()
                except DeadlineExceeded:
                    raise _timed_out(timeout) from None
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
        self._check_usable(on)
        try:
            return await self.transport.offload(blocking_call)
        except Error as error:
            raise self._explain(error, on) from None

    async def answer(self, promise: Promise, timeout: float | None = None) -> Answer:
        await self.transport.wait(promise, timeout and _seconds(timeout))
        if promise.answer is None:
            raise _timed_out(timeout)
        if promise.answer.HasField("error"):
            raise Error.from_proto(promise.answer.error)
        return promise.answer

    async def close(self) -> None:
        if self._refusal is not None:
            return
        self._refuse(FailedPrecondition("the client has been closed", "CLOSED"))
        try:
            with contextlib.suppress(Error):  # Then the lease has ended already, or soon will.
                request = lease_pb2.CloseLeaseRequest(lease_id=self.lease_id)
                await self.transport.call(
                    self.stubs.leases.CloseLease, request, timeout=_CLOSE_SECONDS
                )
        finally:
            await self.transport.close()

    async def _attach(self, has_lane: bool) -> None:
        address = self.transport.endpoint.address
        if has_lane and isinstance(address, UnixAddress):
            lane = Lane(address.lane_path)
            self._lane_socket = lane.attach(self.lease_id)
            self.lane = lane if self._lane_socket else None
        await self.transport.attach(self.lease_id, self._lane_socket)

    def _check_usable(self, on: Queue | None) -> None:
        if self._refusal is not None:
            raise Error.from_proto(self._refusal)
        if on is not None:
            on.check_alive()

    def _explain(self, error: Error, on: Queue | None) -> Error:
        """Puts the cause in place of its symptom."""
        if self._refusal is not None:
            return Error.from_proto(self._refusal)
        self.transport.poll()
        if on is not None and error.reason in ("UNAVAILABLE", "UNKNOWN_EXECUTOR"):
            return LeaseExpired(f"the connection to the server was lost; connect again ({error})")
        return error

    def _refuse(self, error: Error) -> None:
        self._refusal = error.to_proto()
        self._hang_up.detach()
        self.outbox.fail(error)


def _seconds(timeout: float | None) -> float | None:
    """gRPC and locks both overflow on a very long timeout."""
    if timeout is not None and math.isnan(timeout):
        raise InvalidArgument("a timeout is a number of seconds, and not NaN", "BAD_TIMEOUT")
    return None if timeout is None or timeout > _FOREVER_SECONDS else max(timeout, 0)


def _timed_out(timeout: float | None) -> Error:
    return DeadlineExceeded(f"still not done after {timeout:g} s; the work goes on")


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
