"""One lease's use of one executor: the only way to reach its handles there."""

import contextlib
import io
from collections.abc import Iterable
from typing import TYPE_CHECKING

from deviced.common import limits
from deviced.v1.identity_pb2 import ROLE_RUN
from deviced.v1.queue_pb2 import Batch
from deviced_server.core.containers import PinnedArray, Resource
from deviced_server.core.executor import Executor
from deviced_server.core.primitive_cache import Primitive
from deviced_server.executor.frames import CONFIRMED_BATCH
from deviced_server.executor.link import Pin
from deviced_server.executor.link_pb2 import Binding, Call, NewRegion
from deviced_server.executor.replies import OnReply, PendingReply

if TYPE_CHECKING:
    from deviced_server.core.lease import Lease


class Tenancy:
    def __init__(self, lease: "Lease", executor: Executor) -> None:
        self.lease = lease
        self.executor = executor
        self.primitives: dict[int, Primitive] = {}  # By handle.
        self._client = lease.client.id
        lease.identity.need(ROLE_RUN, "work")
        self.compartment = executor.compartment(lease.identity)
        self.check_alive()
        executor.link.send(Call(begin_lease=self.compartment.terms), self._client)

    def check_alive(self) -> None:
        """Once either party has gone, nothing would free what a call made."""
        self.lease.check_alive()
        self.executor.link.check_alive()

    def send_batch(
        self, batch: bytes, pins: list[int], kind: int, on_reply: OnReply | None
    ) -> None:
        self.check_alive()
        self.executor.link.send_batch(batch, pins, kind, self._client, on_reply)

    def ask(self, call: Call) -> PendingReply:
        self.check_alive()
        return self.executor.link.ask(call, self._client)

    def free(self, handles: Iterable[int]) -> None:
        self.send_batch(Batch(frees=handles).SerializeToString(), [], CONFIRMED_BATCH, None)

    def pin_array(self, handle: int) -> tuple[Pin, PendingReply]:
        """Pins at once, so that no later free can overtake. The reply says that it is complete."""
        pin = self.executor.link.new_pin()
        return pin, self.ask(Call(pin_array=Binding(pin=pin.number, handle=handle)))

    async def new_region(self, handle: int, size: int) -> io.FileIO:
        wanted = NewRegion(region=handle, size_bytes=size)
        await (pending := self.ask(Call(new_region=wanted)))
        return pending.memfd

    def hold(self, primitive: Primitive, handle: int) -> None:
        self.check_alive()
        limits.check_new_handle(handle, self.primitives)
        self.primitives[handle] = primitive

    async def bind(self, resource: Resource, handle: int) -> None:
        """Gives the resource a new handle."""
        if isinstance(resource, Primitive):
            self.hold(resource, handle)
        else:
            await self.ask(Call(bind_array=Binding(pin=resource.pin.number, handle=handle)))

    async def put(self, container: str, handles: dict[str, int], *, replace: bool) -> None:
        """Stores what the handles stand for, once the arrays among them are complete."""
        containers, container = self.executor.writable(self.lease.identity, container)
        held = self.primitives
        found: dict[str, Resource] = {n: held[h] for n, h in handles.items() if h in held}
        pinned = {n: self.pin_array(h) for n, h in handles.items() if h not in held}
        with contextlib.ExitStack() as on_failure:  # A traceback would keep the pins.
            for pin, _ in pinned.values():
                on_failure.callback(pin.release)
            for name, (pin, completion) in pinned.items():
                info = (await completion).array
                if info.client_can_write:  # Others are about to rely on it.
                    await self.ask(Call(protect_array=pin.number))
                found[name] = PinnedArray(pin, info.spec, info.size_bytes)
            containers.put(container, found, replace=replace)
            on_failure.pop_all()
