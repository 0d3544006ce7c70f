"""The base of servicers whose calls an executor answers."""

from deviced.v1 import lease_pb2
from deviced.v1.queue_pb2 import Batch
from deviced_server.core.runtime import Runtime
from deviced_server.executor.frames import CONFIRMED_BATCH
from deviced_server.executor.link_pb2 import Call, Reply
from deviced_server.executor.replies import PendingReply


class Forwarder:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def _ask(self, scope: lease_pb2.Scope, call: Call) -> Reply:
        async with self._runtime.tenancy(scope) as tenancy:
            return await tenancy.ask(call)

    async def _submit(self, scope: lease_pb2.Scope, batch: Batch) -> Reply:
        async with self._runtime.tenancy(scope) as tenancy:
            tenancy.send_batch(
                batch.SerializeToString(), [], CONFIRMED_BATCH, pending := PendingReply()
            )
            return await pending
