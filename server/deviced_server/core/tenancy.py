"""One lease's use of one executor: the only way to reach its handles there."""

from deviced.common import limits
from deviced.common.errors import AlreadyExists, InvalidArgument, ResourceExhausted
from deviced_server.core.containers import PinnedArray, Resource
from deviced_server.core.executor import Executor
from deviced_server.core.lease import Lease
from deviced_server.core.primitive_cache import Primitive
from deviced_server.executor.link import OnReply, PendingReply, Pin
from deviced_server.executor.link_pb2 import Binding, Call


class Tenancy:
    def __init__(self, lease: Lease, executor: Executor) -> None:
        self.lease = lease
        self.executor = executor

    @property
    def primitives(self) -> dict[int, Primitive]:
        """By handle. Raises if either party has gone, as nothing would free what came after."""
        self.lease.check_alive()
        self.executor.link.check_alive()
        return self.lease.holdings.setdefault(self.executor, {})

    def send(self, call: Call, on_reply: OnReply | None = None) -> None:
        _ = self.primitives
        call.client = self.lease.client.id
        self.executor.link.send(call, on_reply)

    def ask(self, call: Call) -> PendingReply:
        self.send(call, pending := PendingReply())
        return pending

    def pin_array(self, handle: int) -> tuple[Pin, PendingReply]:
        """Pins at once, so that no later free can overtake. The reply says that it is complete."""
        pin = self.executor.link.new_pin()
        return pin, self.ask(Call(pin_array=Binding(pin=pin.number, handle=handle)))

    def hold(self, primitive: Primitive, handle: int) -> None:
        held = self.primitives
        if handle == 0:
            raise InvalidArgument("a new handle must not be 0", "BAD_HANDLE")
        if handle in held:
            raise AlreadyExists(f"handle {handle} is in use", "HANDLE_IN_USE")
        if len(held) >= limits.MAX_HANDLES:
            raise ResourceExhausted(f"this lease holds {len(held):,} primitives", "OVER_LIMIT")
        held[handle] = primitive

    async def bind(self, resource: Resource, handle: int) -> None:
        """Gives the resource a new handle."""
        if isinstance(resource, Primitive):
            self.hold(resource, handle)
        else:
            await self.ask(Call(bind_array=Binding(pin=resource.pin.number, handle=handle)))

    async def resources(self, handles: dict[str, int]) -> dict[str, Resource]:
        """Returns what the handles stand for, once the arrays among them are complete."""
        held = self.primitives
        found: dict[str, Resource] = {n: held[h] for n, h in handles.items() if h in held}
        pinned = {n: self.pin_array(h) for n, h in handles.items() if h not in held}
        for name, (pin, completion) in pinned.items():
            info = (await completion).array
            found[name] = PinnedArray(pin, info.spec, info.size_bytes)
        return found
