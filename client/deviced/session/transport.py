"""What differs between the blocking client and the asyncio one: how they wait.

Everything above this seam is written once, as coroutines. Under the blocking transport they never
suspend, so they need no event loop, and work inside somebody else's.
"""

import abc
import functools
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

import grpc

from deviced.common.allocator import keep_message_buffers
from deviced.common.errors import LeaseExpired
from deviced.session.endpoint import BulkStubs, Endpoint, Stubs
from deviced.session.outbox import Outbox
from deviced.session.promise import Promise

T = TypeVar("T")

# Gives a call's next response, or None after the last.
Responses = Callable[[], Awaitable[T | None]]


class Transport(abc.ABC):
    blocks: ClassVar[bool]

    def __init__(self, endpoint: Endpoint, api: Any) -> None:
        keep_message_buffers()
        self.endpoint = endpoint
        self._api = api
        self._channels = [endpoint.open_channel(api)]
        self.stubs = Stubs(self._channels[0])
        self.outbox = Outbox(self)
        self._metadata = endpoint.metadata

    @functools.cached_property
    def bulk(self) -> BulkStubs:
        """Chunks get a connection of their own, so that commands never queue behind them."""
        self._channels.append(channel := self.endpoint.open_channel(self._api))
        return BulkStubs(channel)

    @abc.abstractmethod
    def drive(self, steps: Coroutine[Any, Any, Any]) -> Any:
        """Returns what a waiting method should: the result, or something to await for it."""

    @abc.abstractmethod
    def start(self, steps: Coroutine[Any, Any, None]) -> None:
        """Runs steps that belong to a queueing call, in the background if it must not block."""

    @abc.abstractmethod
    async def call(self, method: Callable[..., T], request: Any, **options: Any) -> T:
        """Makes a call that has one response."""

    @abc.abstractmethod
    def responses(
        self, method: "grpc.UnaryStreamMultiCallable[Any, T]", request: Any, timeout: float | None
    ) -> AbstractContextManager[Responses[T]]:
        """Makes a call that streams its responses, and cancels it when the block ends."""

    @abc.abstractmethod
    async def wait(self, promise: Promise, timeout: float | None) -> None:
        """Returns when the promise is fulfilled or the time is up."""

    @abc.abstractmethod
    async def offload(self, blocking_call: Callable[[], T]) -> T: ...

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

    @abc.abstractmethod
    async def close(self) -> None: ...

    def _detached(self, failure: grpc.RpcError | None) -> None:
        error = None if failure is None else self.endpoint.explain(failure)
        if not isinstance(error, LeaseExpired):
            error = LeaseExpired(
                f"the connection to {self.endpoint.address} has ended, and with it this client's "
                f"streams and arrays; connect again"
                + (f" ({failure.details()})" if failure else "")
            )
        self.outbox.fail(error)
