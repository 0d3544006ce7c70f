"""One identity's part of one executor: its containers, and its builds."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from deviced.common.limits import check_quota
from deviced.common.model import OnnxModel
from deviced.v1 import primitive_pb2
from deviced_server.core.containers import Containers
from deviced_server.core.identity import Identity
from deviced_server.core.model_store import Shelved
from deviced_server.core.primitive_cache import Primitive
from deviced_server.executor import link_pb2

if TYPE_CHECKING:
    from deviced_server.core.executor import Executor


class Compartment:
    def __init__(self, executor: "Executor", identity: Identity, job: str) -> None:
        self.executor = executor
        self.identity = identity
        self.containers = Containers(default_name=job)
        self._arriving_bytes = 0
        self.id = executor.id, identity.key  # Its primitives' keys begin with this.

    @property
    def terms(self) -> link_pb2.Terms:
        return self.identity.terms(self.executor.device.memory_limit)

    @contextlib.contextmanager
    def expecting(self, model: OnnxModel) -> Iterator[None]:
        """Models on their way must fit its memory together, or one identity could fill the disk."""
        wanted = self._arriving_bytes + model.nbytes
        check_quota(self.identity.name, self.terms.quotas, "memory_bytes", wanted)
        self._arriving_bytes = wanted
        try:
            yield
        finally:
            self._arriving_bytes -= model.nbytes

    async def build(self, descriptor: primitive_pb2.PrimitiveDescriptor) -> Primitive:
        link, identity = self.executor.link, self.identity
        pin, encoded = link.new_pin(), descriptor.SerializeToString()
        build = link_pb2.Build(pin=pin.number, primitive_descriptor=encoded, terms=self.terms)
        async with contextlib.AsyncExitStack() as until_built:
            if descriptor.HasField("model"):
                model = Shelved(OnnxModel.from_proto(descriptor.model), identity.key)
                folders, build.is_new = until_built.enter_context(
                    self.executor.models.loading(model)
                )
                own_file = model.path_of(descriptor.model.files[0])
                build.model_places.extend(bytes(each / own_file) for each in folders)
            await until_built.enter_async_context(identity.building())
            if not descriptor.HasField("model"):
                identity.check("primitive_bytes", identity.primitive_bytes + len(encoded))
            self.executor.builds += 1
            try:
                built = (await link.ask(link_pb2.Call(build=build))).built
            finally:
                self.executor.builds -= 1
        link.check_alive()  # Or the cache would keep an entry that nobody can reach.
        identity.check_alive()
        # The server holds the descriptor twice: here, and as the cache's key.
        info = primitive_pb2.Primitive(
            executor_id=self.executor.id,
            primitive_descriptor=descriptor,
            outputs=built.outputs,
            parameters=built.parameters,
            model_inputs=built.model_inputs,
            model_outputs=built.model_outputs,
            size_bytes=built.size_bytes + 2 * len(encoded),
        )
        primitive = Primitive(info, pin, built.from_disk)
        if not primitive.is_model:  # A model counts as memory.
            _count(identity, info.size_bytes)
            weakref.finalize(primitive, _count, identity, -info.size_bytes)
        return primitive


def _count(identity: Identity, nbytes: int) -> None:
    identity.primitive_bytes += nbytes
