"""An open executor, as the server sees it."""

import contextlib
import io
import time

from deviced.common.errors import Error
from deviced.common.model import OnnxModel
from deviced.v1 import device_pb2, executor_pb2, primitive_pb2
from deviced_server.core.containers import Containers, PinnedArray
from deviced_server.core.model_store import ModelStore, path_in
from deviced_server.core.primitive_cache import Primitive
from deviced_server.executor import link_pb2
from deviced_server.executor.link import Link, Pin


def key_of(device: device_pb2.Device, sandbox: bool) -> str:
    """Names an executor in the cache, and in its messages."""
    return f"{device.name} as a sandbox" if sandbox else device.name


class Executor:
    def __init__(
        self,
        number: int,
        device: device_pb2.Device,
        link: Link,
        job: str,
        sandbox: bool,
        models: ModelStore,
    ) -> None:
        self.id = number
        self.device = device
        self.link = link
        self.models = models
        self.containers = Containers(default_name=job)
        self.info = executor_pb2.Executor(id=number, pid=link.pid, device=device, sandbox=sandbox)
        self.key = key_of(device, sandbox)
        self.builds = 0  # Under way.
        self.last_wanted = time.monotonic()

    async def build(self, descriptor: primitive_pb2.PrimitiveDescriptor) -> Primitive:
        pin = self.link.new_pin()
        build = link_pb2.Build(pin=pin.number, primitive_descriptor=descriptor.SerializeToString())
        with contextlib.ExitStack() as until_built:
            if descriptor.HasField("model"):
                model = OnnxModel.from_proto(descriptor.model)
                folder, build.is_new = until_built.enter_context(self.models.loading(model))
                build.model_file = bytes(path_in(folder, descriptor.model.files[0], model))
            self.builds += 1
            try:
                built = (await self.link.ask(link_pb2.Call(build=build))).built
            finally:
                self.builds -= 1
        self.link.check_alive()  # Or the cache would keep an entry of a dead executor.
        # The server holds the descriptor twice: here, and as the cache's key.
        info = primitive_pb2.Primitive(
            executor_id=self.id,
            primitive_descriptor=descriptor,
            outputs=built.outputs,
            parameters=built.parameters,
            model_inputs=built.model_inputs,
            model_outputs=built.model_outputs,
            size_bytes=built.size_bytes + 2 * len(build.primitive_descriptor),
        )
        return Primitive(info, pin, built.from_disk)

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
