"""A client's way to one server, over as many leases as it takes."""

import asyncio
import contextlib
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from deviced.common import background, limits
from deviced.common.errors import DeadlineExceeded, Error, LeaseExpired, Unavailable
from deviced.session import deadline
from deviced.session.endpoint import Channel, Endpoint
from deviced.session.session import Session
from deviced.session.transport import Transport
from deviced.v1.lease_pb2 import CreateLeaseRequest

T = TypeVar("T")

_RETRY_SECONDS = 0.05


@dataclass(frozen=True)
class Options:
    """The parameters of `deviced.connect`, which describes them."""

    address: str | None = None
    _: KW_ONLY
    token: str | None = field(default=None, repr=False)
    ca: str | os.PathLike[str] | bytes | None = None
    name: str | None = None
    wait: float = 0
    lease_timeout: float | None = None
    reconnect_timeout: float = 30.0


class Connection:
    """When its lease has ended, its next use starts another, unless the client was evicted."""

    session: Session

    def __init__(
        self, kind: type[Transport], channel: Channel, wanted: CreateLeaseRequest, patience: float
    ) -> None:
        self.stubs = channel.stubs
        self._kind, self._channel = kind, channel
        self._wanted = wanted
        self._patience = patience
        self._background: asyncio.Task[object] | None = None
        self._healing = threading.Lock()

    @classmethod
    async def open(cls, kind: type[Transport], options: Options, task: str = "") -> Self:
        endpoint = Endpoint.resolve(options.address, options.token, options.ca, task)
        name = Path(sys.argv[0]).name if options.name is None else options.name
        limits.check_name("a client's name", name)
        wanted = CreateLeaseRequest(
            name=name, pid=os.getpid(), timeout_seconds=options.lease_timeout or 0
        )
        give_up = time.monotonic() + options.wait
        if endpoint.is_pinned:
            fetch = partial(kind.offload, endpoint.with_certificate)
            endpoint = await _persist(kind, fetch, give_up)
        self = cls(kind, Channel(endpoint, kind.api), wanted, options.reconnect_timeout)
        try:
            self.session = await self._new_session(give_up)
        except BaseException:
            await self._channel.close()
            raise
        return self

    async def live(self) -> Session:
        """Returns a session that has a lease, as far as is known."""
        if self.session.is_ready():
            return self.session
        give_up = time.monotonic() + self._patience
        while not self._healing.acquire(blocking=False):  # Threads and tasks both take turns so.
            self.session.check_usable()
            await _pause(self._kind)
        try:
            return await self._heal(self.session, give_up)
        finally:
            self._healing.release()

    async def call(self, method: Callable[..., T], request: Any) -> T:
        return await (await self.live()).call(method, request)

    async def pages(self, method: Callable[..., T], request: Any) -> list[T]:
        return await (await self.live()).pages(method, request)

    def in_background(self, healing: Coroutine[Any, Any, object]) -> None:
        """For asyncio, where a call that cannot wait has met a loss. One at a time is enough."""
        if self._background is None or self._background.done():
            self._background = background.start(healing)
        else:
            healing.close()

    async def close(self) -> None:
        if await self.session.close():
            with contextlib.suppress(DeadlineExceeded):
                while self._healing.locked():  # Its new lease must be closed on this channel.
                    await _pause(self._kind)
            await self._channel.close()

    async def _heal(self, old: Session, give_up: float) -> Session:
        old.check_usable()
        while (failure := old.outbox.failure) is None:  # It is resuming its lease.
            if old.is_ready():
                return old
            if time.monotonic() > give_up:
                raise self._channel.endpoint.unreachable("the connection was lost")
            await _pause(self._kind)
        old.check_usable()
        if "final" in failure.metadata:
            raise Error.from_proto(failure)
        await old.transport.close()
        self._wanted.replaces = old.lease_id
        new = await self._new_session(give_up)
        self.session = new
        if old.is_closed:  # Meanwhile.
            await new.close()
        new.check_usable()
        return new

    async def _new_session(self, give_up: float) -> Session:
        async def attempt() -> Session:
            if hasattr(self, "session"):
                self.session.check_usable()
            return await Session.open(self._kind(self._channel), self._wanted)

        return await _persist(self._kind, attempt, give_up)


async def _persist(kind: type[Transport], attempt: Callable[[], Awaitable[T]], give_up: float) -> T:
    """Tries until a server is there."""
    while True:
        try:
            return await attempt()
        except (Unavailable, LeaseExpired) as error:
            if "final" in error.metadata or not time.monotonic() < give_up:
                raise
        await _pause(kind)


async def _pause(kind: type[Transport]) -> None:
    if deadline.has_passed():
        raise DeadlineExceeded("the time ran out while waiting for the server to be there")
    await kind.sleep(_RETRY_SECONDS)
