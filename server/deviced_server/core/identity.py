"""Who is calling, what they may do, and what they have taken."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator
from typing import Any

from deviced.common.errors import PermissionDenied
from deviced.common.limits import MAX_CALLS, over_quota
from deviced.v1 import identity_pb2 as pb
from deviced_server.executor.link_pb2 import Terms

OWNER = "owner"

_WAITING_PER_BUILD = 256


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
        self._builds = 0  # Under way or waiting.
        self._building = 0
        self._build_ended = asyncio.Condition()

    @property
    def is_admin(self) -> bool:
        return self.info.role == pb.ROLE_ADMIN

    def need(self, role: pb.Role.ValueType, what: str) -> None:
        if self.info.role < role:
            needed, own = (role_name(each) for each in (role, self.info.role))
            message = f"{what} needs the role {needed}, and {self.name} has {own}"
            raise PermissionDenied(message, "NEEDS_ROLE", role=needed)

    def check(self, quota: str, wanted: float) -> None:
        if wanted > (limit := getattr(self.info.quotas, quota)) > 0:
            raise over_quota(self.name, quota, wanted, limit)

    def terms(self, memory_limit: int) -> Terms:
        """For an executor that has this much memory."""
        terms = Terms(key=self.key, name=self.name, quotas=self.info.quotas)
        if not self.is_admin and not terms.quotas.memory_bytes:
            terms.quotas.memory_bytes = memory_limit // 2
        return terms

    def admit(self, call: "asyncio.Task[Any]") -> None:
        if len(self.calls) >= MAX_CALLS and self.name != OWNER:
            raise over_quota(self.name, "calls under way", len(self.calls) + 1, MAX_CALLS)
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
