"""Builds a key once, however many callers race for it."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from deviced.common import background

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class SingleFlight(Generic[K, V]):
    """A build has a task of its own, so no caller's cancellation reaches it. Nothing is kept."""

    def __init__(self) -> None:
        self._flights: dict[K, asyncio.Task[V]] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._flights

    def run(self, key: K, build: Callable[[], Coroutine[Any, Any, V]]) -> asyncio.Future[V]:
        """Joins the build of `key` that is under way, or starts this one."""
        if key not in self._flights:
            self._flights[key] = background.start(self._fly(key, build))
        return self.join(key)

    def join(self, key: K) -> asyncio.Future[V]:
        return asyncio.shield(self._flights[key])

    async def _fly(self, key: K, build: Callable[[], Coroutine[Any, Any, V]]) -> V:
        try:
            return await build()
        finally:
            del self._flights[key]
