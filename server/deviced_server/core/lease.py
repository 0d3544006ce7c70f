"""A lease: one client's handles, the order of its batches, and its lifetime."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable

from deviced.common.errors import Cancelled, Error, FailedPrecondition, LeaseExpired, Unavailable
from deviced.v1 import error_pb2, lease_pb2, queue_pb2
from deviced_server import logs
from deviced_server.core.backlog import Backlog
from deviced_server.core.executor import Executor
from deviced_server.core.identity import Identity
from deviced_server.core.mailbox import Mailbox
from deviced_server.core.tenancy import Tenancy
from deviced_server.executor.link_pb2 import Call

UNIX_PEER = "unix"

# How long a call may wait for a batch that nothing shows to be on its way.
_PATIENCE_SECONDS = 2.0


class Lease:
    def __init__(
        self,
        identity: Identity,
        client: lease_pb2.ClientInfo,
        timeout: float,
        on_end: Callable[["Lease"], None],
    ) -> None:
        self.id = secrets.token_urlsafe(18)
        self.identity = identity
        self.client = client
        self.timeout = timeout
        self.created = self.last_used = time.monotonic()
        self.calls_in_flight: set[asyncio.Timeout] = set()
        self.sequence = 0  # Of the last batch accepted.
        self.submitting = asyncio.Lock()
        self.backlog = Backlog(identity)
        self.attachment: asyncio.Timeout | None = None  # Cuts its Attach call off.
        self._attaching = asyncio.Lock()
        self._mailbox: Mailbox | None = None  # A resumable one stays between calls.
        self._tenancies: dict[Executor, Tenancy] = {}
        self.ending: error_pb2.Error | None = None
        self._progress = asyncio.Event()
        self._on_end = on_end
        self._timer = asyncio.get_running_loop().call_later(timeout, self._expire_if_unused)

    @contextlib.asynccontextmanager
    async def call(self) -> AsyncIterator[None]:
        """A call that is under way keeps the lease from expiring, and fails if it is ended."""
        try:
            async with asyncio.timeout(None) as cut_off:
                self.calls_in_flight.add(cut_off)
                yield
        except TimeoutError:
            self.check_alive()
            raise Unavailable("the call's connection has been replaced") from None
        finally:
            self.calls_in_flight.remove(cut_off)
            self.last_used = time.monotonic()

    @property
    def in_logs(self) -> dict[str, object]:
        client = self.client
        return {
            "client": client.id,
            "identity": client.identity,
            "name": client.name,
            "peer": client.peer,
        }

    def check_alive(self) -> None:
        if self.ending is not None:
            raise Error.from_proto(self.ending)

    def check_detached(self) -> None:
        if self._mailbox is not None:
            raise FailedPrecondition("this lease has an Attach call open", "ALREADY_ATTACHED")

    def tenancy(self, executor: Executor) -> Tenancy:
        if executor not in self._tenancies:
            self._tenancies[executor] = Tenancy(self, executor)
        return self._tenancies[executor]

    def advance(self) -> None:
        self.sequence += 1
        self.last_used = time.monotonic()
        self._progress.set()  # Wakes those who wait now, even though it is cleared again.
        self._progress.clear()

    async def reach(self, sequence: int) -> None:
        """Waits until that batch has been accepted."""
        while self.sequence < sequence:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._progress.wait()
            except TimeoutError:
                if self._mailbox is None and not self.submitting.locked():
                    raise FailedPrecondition(
                        f"this call is to follow batch {sequence}, "
                        f"and the lease has sent only {self.sequence}",
                        "BAD_SEQUENCE",
                    ) from None

    @contextlib.asynccontextmanager
    async def attach(self, is_resumable: bool) -> AsyncIterator[Mailbox]:
        if not (is_resumable and self._mailbox and self._mailbox.is_resumable):
            self.check_detached()
        mailbox = self._mailbox = self._mailbox or Mailbox(self.backlog, is_resumable)
        if self.attachment:  # Its connection is likely dead, and so are the calls on that.
            _cut_off([self.attachment, *self.calls_in_flight])
        try:
            async with self._attaching, asyncio.timeout(None) as self.attachment:
                try:
                    yield mailbox
                finally:
                    self._detach(mailbox)
        except TimeoutError:
            raise Unavailable("a newer Attach call has taken this one's place") from None

    def _detach(self, mailbox: Mailbox) -> None:
        self.attachment, self.last_used = None, time.monotonic()
        if not mailbox.is_resumable:
            mailbox.fail(Cancelled("the Attach call has ended"))
            self._mailbox = None
        # Over TCP the network may be at fault, and not the client.
        if self.client.peer == UNIX_PEER or (mailbox.is_resumable and mailbox.has_failed):
            self.end("its Attach call ended")

    def notify(self, notice: queue_pb2.Notice) -> None:
        if self._mailbox is not None:
            self._mailbox.post(notice)

    def holds_primitives_on(self, executor: Executor) -> bool:
        return executor in self._tenancies and bool(self._tenancies[executor].primitives)

    def forget_executor(self, executor: Executor) -> None:
        if tenancy := self._tenancies.pop(executor, None):
            tenancy.primitives.clear()
        self.backlog.set_congested(executor.id, False)

    def end(self, cause: str, *, is_final: bool = False) -> None:
        """After a final end, its client must not connect again by itself."""
        if self.ending is not None:
            return
        self.ending = LeaseExpired(f"the lease has ended: {cause}").to_proto()
        if is_final:
            self.ending.metadata["final"] = "true"
        (logs.info if is_final else logs.debug)("lease ended", **self.in_logs, cause=cause)
        self._timer.cancel()
        self._on_end(self)
        for executor in list(self._tenancies):
            executor.link.send(Call(end_lease=self.ending), self.client.id)
            self.forget_executor(executor)
        if self._mailbox is not None:
            self._mailbox.fail(Error.from_proto(self.ending))
        _cut_off(self.calls_in_flight)

    def _expire_if_unused(self) -> None:
        in_use = self.calls_in_flight or self.attachment
        left = self.timeout - (0 if in_use else time.monotonic() - self.last_used)
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._expire_if_unused)
        else:
            self.end(f"it went unused for {self.timeout:g} s")


def _cut_off(calls: Iterable[asyncio.Timeout]) -> None:
    for call in calls:
        if not call.expired():
            call.reschedule(0)
