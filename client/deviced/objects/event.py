"""A point in a stream."""

from typing import TYPE_CHECKING

from deviced.objects.handle import Handle, check_type
from deviced.objects.mode import Mode, Remote, waits
from deviced.session import deadline
from deviced.v1 import event_pb2

if TYPE_CHECKING:
    from deviced.objects.tenancy import Tenancy


class Event(Handle, Remote[Mode]):
    def __init__(self, tenancy: "Tenancy", handle: int) -> None:
        super().__init__(tenancy, handle)
        self._session = tenancy.session

    @waits
    async def is_done(self) -> bool:
        """Says whether the stream has reached this point, or has failed before it."""
        request = event_pb2.GetEventRequest(scope=self._tenancy.scope(), event=self._live_handle())
        return (await self._tenancy.call(self._session.stubs.events.GetEvent, request)).done

    @waits
    async def sync(self, timeout: float | None = None) -> None:
        """Waits for the stream to reach this point, and raises its error if it failed before."""
        await self._completed_ns(timeout)

    @waits
    async def elapsed_since(self, start: "Event[Mode]", timeout: float | None = None) -> float:
        """Waits for both events, and returns the seconds between them on the device."""
        check_type(start, Event, "elapsed_since")
        start._handle_on(self._tenancy)
        with deadline.timeout(timeout):
            return (await self._completed_ns() - await start._completed_ns()) / 1e9

    def __repr__(self) -> str:
        return f"<Event {self._handle} on {self._tenancy.place}>"

    async def _completed_ns(self, timeout: float | None = None) -> int:
        promise = self._tenancy.queue.sync(self._live_handle())
        return (await self._session.answer(promise, timeout)).completed_ns
