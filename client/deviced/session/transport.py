"""What differs between the blocking client and the asyncio one: how they wait.

Everything above this seam is written once, as coroutines. Under the blocking transport they never
suspend, so they need no event loop, and work inside somebody else's.

Each transport keeps the `deadline` by its own clock. gRPC does not: a call that is behind bytes
which are stuck in the connection ends only once they have left.
"""

import abc
import math
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

import grpc

from deviced.common.allocator import keep_message_buffers
from deviced.common.errors import LeaseExpired
from deviced.session.endpoint import BulkStubs, Channel
from deviced.session.outbox import Outbox
from deviced.session.promise import Promise
from deviced.v1.queue_pb2 import AttachRequest

T = TypeVar("T")

RESUME_PAUSE_SECONDS = 0.05
_DROPPED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)

# Gives a call's next response, or None after the last.
Responses = Callable[[], Awaitable[T | None]]


class Transport(abc.ABC):
    """Carries one lease."""

    blocks: ClassVar[bool]
    api: Any  # `grpc` or `grpc.aio`.

    def __init__(self, channel: Channel) -> None:
        keep_message_buffers()
        self.endpoint = channel.endpoint
        self.stubs = channel.stubs
        self.outbox = Outbox(self)
        self.metadata = self.endpoint.metadata
        self.resume_seconds = 0.0  # For how long a dropped Attach call is made again.
        self._bulk: Channel | None = None
        self._is_hung_up = False
        self._dropped_at = -math.inf

    @property
    def bulk(self) -> BulkStubs:
        """Chunks get a connection of their own, so that commands never queue behind them."""
        self._bulk = self._bulk or Channel(self.endpoint, self.api)
        return self._bulk.bulk

    @staticmethod
    @abc.abstractmethod
    async def sleep(seconds: float) -> None: ...

    @staticmethod
    @abc.abstractmethod
    async def gather(jobs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """Runs them at the same time."""

    @staticmethod
    @abc.abstractmethod
    def as_requests(requests: AsyncIterator[T]) -> Any:
        """Returns them in the form that a call with streamed requests takes."""

    @staticmethod
    @abc.abstractmethod
    def drive(steps: Coroutine[Any, Any, Any]) -> Any:
        """Returns what a waiting method should: the result, or something to await for it."""

    @abc.abstractmethod
    def start(self, steps: Coroutine[Any, Any, None]) -> None:
        """Runs steps that belong to a queueing call, in the background if it must not block."""

    @abc.abstractmethod
    async def call(self, method: Callable[..., T], request: Any) -> T:
        """Makes a call that has one response."""

    @abc.abstractmethod
    def responses(
        self, method: "grpc.UnaryStreamMultiCallable[Any, T]", request: Any
    ) -> AbstractContextManager[Responses[T]]:
        """Makes a call that streams its responses, and cancels it when the block ends.

        Each read keeps the deadline that is in force then. Once one has raised, read no more.
        """

    @abc.abstractmethod
    async def wait(self, promise: Promise, timeout: float | None) -> None:
        """Returns when the promise is fulfilled or the time is up."""

    @staticmethod
    @abc.abstractmethod
    async def offload(blocking_call: Callable[[], T]) -> T: ...

    @abc.abstractmethod
    async def attach(self, lease_id: str, lane: socket.socket | None) -> None:
        """Starts carrying batches and notices: on an attached lane, or else on a gRPC call."""

    @abc.abstractmethod
    def wake(self) -> None: ...

    @abc.abstractmethod
    def poll(self) -> None:
        """Takes in the notices that have come, if nothing does so in the background."""

    @abc.abstractmethod
    def hurry(self) -> None: ...

    @abc.abstractmethod
    async def give_way(self) -> None:
        """Lets the sender run, if only an await can."""

    @abc.abstractmethod
    def flush_later(self) -> None: ...

    @abc.abstractmethod
    def hang_up(self) -> None:
        """Sends no more batches. It must be safe to call from a finalizer."""

    async def close(self) -> None:
        if self._bulk is not None:
            await self._bulk.close()

    def _greeting(self, lease_id: str) -> AttachRequest:
        resumable, received = bool(self.resume_seconds), self.outbox.received
        return AttachRequest(lease_id=lease_id, resumable=resumable, received=received)

    def _resumes(self, failure: grpc.RpcError | None) -> bool:
        """The Attach call has ended. Says whether to make another, or else ends the session."""
        if self.outbox.attached.answer is not None:
            self._dropped_at = time.monotonic()
        is_dropped = failure is not None and failure.code() in _DROPPED and not self._is_hung_up
        if is_dropped and time.monotonic() < self._dropped_at + self.resume_seconds:
            return self.outbox.rewind()
        self._detached(failure)
        return False

    def _detached(self, failure: grpc.RpcError | None) -> None:
        error = None if failure is None else self.endpoint.explain(failure)
        if not isinstance(error, LeaseExpired):
            error = LeaseExpired(
                f"the connection to {self.endpoint.address} has ended, and with it this client's "
                f"streams and arrays" + (f" ({failure.details()})" if failure else "")
            )
        self.outbox.fail(error)
