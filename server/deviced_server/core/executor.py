"""An open executor, as the server sees it."""

import io
import time

from deviced.common.errors import Error, NotFound, PermissionDenied
from deviced.v1 import device_pb2, executor_pb2
from deviced_server.core.compartment import Compartment
from deviced_server.core.containers import Containers, PinnedArray
from deviced_server.core.identity import Identity
from deviced_server.core.model_store import ModelStore
from deviced_server.executor import link_pb2
from deviced_server.executor.link import Link, Pin


def key_of(device: device_pb2.Device, sandbox_of: Identity | None) -> str:
    """Names an executor in the cache, and in its messages."""
    return f"{device.name} as a sandbox for {sandbox_of.name}" if sandbox_of else device.name


class Executor:
    def __init__(
        self,
        number: int,
        device: device_pb2.Device,
        link: Link,
        job: str,
        sandbox_of: Identity | None,
        models: ModelStore,
    ) -> None:
        self.id = number
        self.device = device
        self.link = link
        self.models = models
        self.sandbox_of = sandbox_of
        self.compartments: dict[Identity, Compartment] = {}
        self.info = executor_pb2.Executor(id=number, pid=link.pid, device=device)
        if sandbox_of:
            self.info.sandbox, self.info.identity = True, sandbox_of.name
        self.key = key_of(device, sandbox_of)
        self.builds = 0  # Under way.
        self.last_wanted = self.last_worked = time.monotonic()
        self._job = job

    def is_seen_by(self, identity: Identity) -> bool:
        return self.sandbox_of in (None, identity) or identity.is_admin

    def compartment(self, identity: Identity) -> Compartment:
        if identity not in self.compartments:
            self.link.check_alive()
            identity.check_alive()
            if self.sandbox_of not in (None, identity):
                raise PermissionDenied("that sandbox is another identity's", "NOT_YOURS")
            self.compartments[identity] = Compartment(self, identity, self._job)
        return self.compartments[identity]

    def readable(self, reader: Identity, container: str) -> tuple[Containers, str]:
        """Returns the containers among which "name" or "owner:name" is, and the name there."""
        owner, _, name = container.rpartition(":")
        if owner in ("", reader.name):
            return self.compartment(reader).containers, name
        for identity, compartment in self.compartments.items():
            if identity.name == owner and compartment.containers.is_shared(name, reader.name):
                return compartment.containers, name
        # The same whether it is absent or private.
        raise NotFound(
            f"no container {container!r} is shared with {reader.name}", "UNKNOWN_RESOURCE"
        )

    def writable(self, writer: Identity, container: str) -> tuple[Containers, str]:
        owner, _, name = container.rpartition(":")
        if owner not in ("", writer.name):
            raise PermissionDenied(f"only {owner!r} can change {container!r}", "NOT_YOURS")
        return self.compartment(writer).containers, name

    def pin_failure(self, error: Error) -> Pin:
        """Returns a stand-in for a primitive, which fails the commands that run it."""
        pin = self.link.new_pin()
        failure = link_pb2.PinnedFailure(pin=pin.number, error=error.to_proto())
        self.link.send(link_pb2.Call(pin_failure=failure))
        return pin

    async def share(self, array: PinnedArray) -> io.FileIO:
        """Returns a sealed memfd of the array's memory. The first call moves the array there."""
        await (pending := self.link.ask(link_pb2.Call(share_array=array.pin.number)))
        return pending.memfd

    async def stats(self, *, by_client: bool = False) -> link_pb2.Stats:
        return (await self.link.ask(link_pb2.Call(get_stats=by_client))).stats
