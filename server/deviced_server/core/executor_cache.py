"""The open executors: for each device, at most a shared one and a sandbox."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Generic, TypeVar

from deviced.common.errors import NotFound
from deviced_server.core.single_flight import SingleFlight

E = TypeVar("E")


class ExecutorCache(Generic[E]):
    """Devices open in parallel, a hit never waits, and a failed opening is not remembered."""

    def __init__(self) -> None:
        self._open: dict[str, E] = {}
        self._openings: SingleFlight[str, E] = SingleFlight()

    def __iter__(self) -> Iterator[E]:
        return iter(list(self._open.values()))

    def get(self, device: str) -> E:
        if device not in self._open:
            message = f"no executor is open on {device}; get_or_create_executor opens one"
            raise NotFound(message, "NO_EXECUTOR")
        return self._open[device]

    async def get_or_create(self, device: str, open_executor: Callable[[], Awaitable[E]]) -> E:
        async def open_and_keep() -> E:
            executor = self._open[device] = await open_executor()
            return executor

        if device in self._open:
            return self._open[device]
        return await self._openings.run(device, open_and_keep)

    def forget(self, device: str) -> None:
        self._open.pop(device, None)  # It may end before its opening does.
