"""Who is calling, what they may do, and what they have taken."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Iterator
from typing import Any

from deviced.common.errors import PermissionDenied, Unauthenticated
from deviced.common.limits import MAX_CALLS, check_quota, over_quota
from deviced.v1 import identity_pb2 as pb
from deviced_server.executor.link_pb2 import Terms

OWNER = "owner"

_WAITING_PER_BUILD = 256
# Such calls are always taken, so that an identity whose buffers are full can still tidy up.
_SMALL_BYTES = 16 << 10


class Identity:
    """`key` keeps its things apart from all others', those of a revoked namesake included."""

    def __init__(self, info: pb.Identity, key: str) -> None:
        self.name = info.name
        self.key = key
        self.info = info
        self.calls: set[asyncio.Task[Any]] = set()
        self.is_revoked = False
        self.leases = 0
        self.primitive_bytes = 0
        self.buffer_bytes = 0
        self.resendable_bytes = 0  # Bounded like those, but dropped instead of refused.
        self._builds = 0  # Under way or waiting.
        self._building = 0
        self._build_ended = asyncio.Condition()

    @property
    def is_admin(self) -> bool:
        return self.info.role == pb.ROLE_ADMIN

    def check_alive(self) -> None:
        if self.is_revoked:
            raise Unauthenticated("the token was revoked")

    def need(self, role: pb.Role.ValueType, what: str) -> None:
        if self.info.role < role:
            needed, own = (role_name(each) for each in (role, self.info.role))
            message = f"{what} needs the role {needed}, and {self.name} has {own}"
            raise PermissionDenied(message, "NEEDS_ROLE", role=needed)

    def check(self, quota: str, wanted: float) -> None:
        check_quota(self.name, self.info.quotas, quota, wanted)

    def check_buffers(self, nbytes: int) -> None:
        if nbytes > _SMALL_BYTES:
            self.check("buffer_bytes", self.buffer_bytes + nbytes)

    @contextlib.contextmanager
    def buffering(self, nbytes: int) -> Iterator[None]:
        self.check_buffers(nbytes)
        self.buffer_bytes += nbytes
        try:
            yield
        finally:
            self.buffer_bytes -= nbytes

    def terms(self, memory_limit: int) -> Terms:
        """For an executor that has this much memory."""
        terms = Terms(key=self.key, name=self.name, quotas=self.info.quotas)
        if not self.is_admin and not terms.quotas.memory_bytes:
            terms.quotas.memory_bytes = memory_limit // 2
        return terms

    def admit(self, call: "asyncio.Task[Any]") -> None:
        if len(self.calls) >= MAX_CALLS and self.name != OWNER:
            raise over_quota(self.name, "calls", len(self.calls) + 1, MAX_CALLS)
        self.calls.add(call)

    def cancel_calls(self) -> None:
        for call in self.calls:
            call.cancel()

    @contextlib.asynccontextmanager
    async def building(self) -> AsyncIterator[None]:
        quotas = self.info.quotas
        if self._builds >= (most := quotas.builds * (1 + _WAITING_PER_BUILD)) > 0:
            raise over_quota(self.name, "builds, with those that wait", self._builds + 1, most)
        self._builds += 1
        try:
            async with self._build_ended:
                await self._build_ended.wait_for(lambda: not 0 < quotas.builds <= self._building)
            self._building += 1
            try:
                yield
            finally:
                self._building -= 1
                async with self._build_ended:
                    self._build_ended.notify_all()
        finally:
            self._builds -= 1


def role_name(role: pb.Role.ValueType) -> str:
    return pb.Role.Name(role).removeprefix("ROLE_").lower()


caller: contextvars.ContextVar[Identity] = contextvars.ContextVar("caller")
