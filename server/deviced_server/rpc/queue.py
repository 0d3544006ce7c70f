"""QueueService."""

import asyncio
from collections.abc import AsyncIterator

from deviced.common import limits
from deviced.v1 import queue_pb2 as pb
from deviced_server.core.dispatch import Dispatcher
from deviced_server.core.lease import Lease
from deviced_server.core.mailbox import Mailbox
from deviced_server.core.runtime import Runtime
from deviced_server.rpc.handlers import Send, first_of

# A resumable client keeps each batch until it hears that it came.
_MOST_UNTOLD_BYTES = 64 * limits.KIB


class QueueService:
    def __init__(self, runtime: Runtime) -> None:
        self._leases = runtime.leases
        self._dispatcher = Dispatcher(runtime)

    async def Enqueue(self, request: pb.EnqueueRequest) -> pb.EnqueueResponse:
        lease = self._leases.get(request.lease_id)
        async with lease.call():
            return pb.EnqueueResponse(answer=await self._dispatcher.enqueue(lease, request.batch))

    async def Attach(
        self, requests: AsyncIterator[pb.AttachRequest], send: Send[pb.AttachResponse | bytes]
    ) -> None:
        first = await first_of(requests)
        lease = self._leases.get(first.lease_id)
        async with lease.attach(first.resumable) as mailbox:
            for response in (b"", *mailbox.missed(first.received)):
                await send(response)
            reading = asyncio.create_task(self._read(lease, first, requests, mailbox))
            try:
                await mailbox.deliver(send)
            finally:
                reading.cancel()

    async def _read(
        self,
        lease: Lease,
        request: pb.AttachRequest | None,
        requests: AsyncIterator[pb.AttachRequest],
        mailbox: Mailbox,
    ) -> None:
        try:
            async with lease.submitting:
                untold = 0
                while request is not None:
                    batches = request.batches[:]
                    limits.check_count("batches", len(batches), limits.MAX_REQUEST_BATCHES)
                    for batch in batches:
                        await self._dispatcher.post(lease, batch, mailbox)
                    if mailbox.is_resumable:
                        mailbox.confirm(request.received)
                        mailbox.accepted = lease.sequence
                        untold += request.ByteSize()
                        if untold > _MOST_UNTOLD_BYTES:
                            untold = 0
                            mailbox.nudge()
                    request = await anext(requests, None)
            mailbox.close()
        except Exception as failure:
            mailbox.fail(failure)
