"""A lease: one client's handles, the order of its batches, and its lifetime."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator

from deviced.common.errors import Cancelled, Error, FailedPrecondition, LeaseExpired
from deviced.v1 import error_pb2, lease_pb2, queue_pb2
from deviced_server.core.backlog import Backlog
from deviced_server.core.executor import Executor
from deviced_server.core.mailbox import Mailbox
from deviced_server.core.tenancy import Tenancy
from deviced_server.executor.link_pb2 import Call

UNIX_PEER = "unix"

# How long a call may wait for a batch that nothing shows to be on its way.
_PATIENCE_SECONDS = 2.0


class Lease:
    def __init__(
        self, client: lease_pb2.ClientInfo, timeout: float, on_end: Callable[["Lease"], None]
    ) -> None:
        self.id = secrets.token_urlsafe(18)
        self.client = client
        self.timeout = timeout
        self.created = self.last_used = time.monotonic()
        self.calls_in_flight: set[asyncio.Timeout] = set()
        self.sequence = 0  # Of the last batch accepted.
        self.submitting = asyncio.Lock()
        self.backlog = Backlog()
        self.mailbox: Mailbox | None = None
        self._tenancies: dict[Executor, Tenancy] = {}
        self._ending: error_pb2.Error | None = None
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
            raise
        finally:
            self.calls_in_flight.remove(cut_off)
            self.last_used = time.monotonic()

    def check_alive(self) -> None:
        if self._ending is not None:
            raise Error.from_proto(self._ending)

    def check_detached(self) -> None:
        if self.mailbox is not None:
            raise FailedPrecondition("this lease has an Attach call open", "ALREADY_ATTACHED")

    def tenancy(self, executor: Executor) -> Tenancy:
        if executor not in self._tenancies:
            tenancy = Tenancy(self, executor)
            tenancy.check_alive()
            self._tenancies[executor] = tenancy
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
                if self.mailbox is None and not self.submitting.locked():
                    raise FailedPrecondition(
                        f"this call is to follow batch {sequence}, "
                        f"and the lease has sent only {self.sequence}",
                        "BAD_SEQUENCE",
                    ) from None

    @contextlib.contextmanager
    def attach(self) -> Iterator[Mailbox]:
        self.check_detached()
        mailbox = self.mailbox = Mailbox(self.backlog)
        try:
            yield mailbox
        finally:
            mailbox.fail(Cancelled("the Attach call has ended"))
            self.mailbox = None
            self.last_used = time.monotonic()
            # Over TCP the network may be at fault, and not the client.
            if self.client.peer == UNIX_PEER:
                self.end("its Attach call ended")

    def notify(self, notice: queue_pb2.Notice) -> None:
        if self.mailbox is not None:
            self.mailbox.post(notice)

    def holds_primitives_on(self, executor: Executor) -> bool:
        return executor in self._tenancies and bool(self._tenancies[executor].primitives)

    def forget_executor(self, executor: Executor) -> None:
        if tenancy := self._tenancies.pop(executor, None):
            tenancy.primitives.clear()
        self.backlog.set_congested(executor.id, False)

    def end(self, cause: str) -> None:
        if self._ending is not None:
            return
        self._ending = LeaseExpired(f"the lease has ended: {cause}; connect again").to_proto()
        self._timer.cancel()
        self._on_end(self)
        for executor in list(self._tenancies):
            executor.link.send(Call(end_lease=self._ending), self.client.id)
            self.forget_executor(executor)
        if self.mailbox is not None:
            self.mailbox.fail(Error.from_proto(self._ending))
        for cut_off in self.calls_in_flight:
            cut_off.reschedule(0)

    def _expire_if_unused(self) -> None:
        in_use = self.calls_in_flight or self.mailbox is not None
        left = self.timeout - (0 if in_use else time.monotonic() - self.last_used)
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._expire_if_unused)
        else:
            self.end(f"it went unused for {self.timeout:g} s")
