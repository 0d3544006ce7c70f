"""Takes a lease's batches in order, resolves their primitives, and forwards them.

The commands themselves are never read here: that is the executor's work, on another core.
"""

import asyncio
from collections.abc import Awaitable
from functools import partial

from deviced.common import limits
from deviced.common.errors import AlreadyExists, Error, FailedPrecondition, NotFound
from deviced.v1.primitive_pb2 import PrimitiveDescriptor
from deviced.v1.queue_pb2 import Answer, Batch, Copy, Notice, Rejection
from deviced_server.core import transfers
from deviced_server.core.lease import Lease
from deviced_server.core.mailbox import Mailbox
from deviced_server.core.primitive_cache import Primitive
from deviced_server.core.runtime import Runtime
from deviced_server.core.tenancy import Tenancy
from deviced_server.executor.link import OnReply, PendingReply
from deviced_server.executor.link_pb2 import Call, Reply, Submit


class Dispatcher:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._copies: set[asyncio.Task[None]] = set()

    async def enqueue(self, lease: Lease, batch: Batch) -> Answer:
        """Returns the query's answer, or raises the batch's first error."""
        weight = _answer_weight(batch)
        async with lease.submitting:
            await _take_turn(lease, batch)
            lease.backlog.add_reply_bytes(weight)
            try:
                await self._forward(lease, batch, pending := PendingReply(), confirm=True)
            except BaseException:
                lease.backlog.add_reply_bytes(-weight)
                raise
        try:
            answer = (await pending).answer
        finally:
            lease.backlog.add_reply_bytes(-weight)
        answer.sequence = batch.sequence
        return answer

    async def post(self, lease: Lease, batch: Batch, mailbox: Mailbox) -> None:
        """Returns once the batch is on its way. Its answer and its errors go to the mailbox."""
        async with lease.submitting:
            await _take_turn(lease, batch)
            on_reply = None
            if batch.HasField("query"):
                mailbox.promise(weight := _answer_weight(batch))
                on_reply = partial(_answer, mailbox, batch.sequence, weight)
            try:
                await self._forward(lease, batch, on_reply, confirm=False)
            except Error as error:
                rejection = Rejection(sequence=batch.sequence, error=error.to_proto())
                mailbox.post(Notice(rejection=rejection))
                if on_reply is not None:
                    on_reply(Reply(error=rejection.error), b"")

    async def _forward(
        self, lease: Lease, batch: Batch, on_reply: OnReply | None, *, confirm: bool
    ) -> None:
        """A batch that is refused still uses up its number. One that is cancelled does not."""
        try:
            limits.check_count("commands", len(batch.commands), limits.MAX_BATCH_COMMANDS)
            limits.check_count("primitives", len(batch.primitives), limits.MAX_BATCH_COMMANDS)
            limits.check_count("frees", len(batch.frees), limits.MAX_BATCH_FREES)
            tenancy = Tenancy(lease, self._runtime.executor(batch.executor_id))
            await tenancy.executor.link.drain()
            call = Call(submit=Submit(batch=batch, confirm=confirm))
            # The list keeps each primitive alive until the batch is sent, evicted or not.
            primitives = await self._resolve(tenancy, batch)
            for index, primitive in enumerate(primitives):
                if isinstance(primitive, Error):
                    call.submit.primitive_errors[index].CopyFrom(primitive.to_proto())
                call.submit.primitives.append(
                    0 if isinstance(primitive, Error) else primitive.pin.number
                )
            if on_reply is not None and batch.query.HasField("copy"):
                self._send_with_copy(tenancy, call, batch.query.copy, on_reply)
            else:
                tenancy.send(call, on_reply)
            if held := tenancy.primitives:
                for handle in batch.frees[:]:
                    held.pop(handle, None)
        except Error:
            lease.advance()
            raise
        lease.advance()

    async def _resolve(self, tenancy: Tenancy, batch: Batch) -> list[Primitive | Error]:
        cache, executor = self._runtime.primitives, tenancy.executor

        async def build(index: int, descriptor: PrimitiveDescriptor) -> None:
            try:
                resolved[index], _ = await cache.get_or_create(executor, descriptor)
            except Error as error:
                resolved[index] = error

        resolved: dict[int, Primitive | Error] = {}
        builds = []
        for index, reference in enumerate(batch.primitives):
            if reference.HasField("held"):
                resolved[index] = tenancy.primitives.get(reference.held) or NotFound(
                    f"this lease holds no primitive {reference.held} on this executor",
                    "UNKNOWN_HANDLE",
                )
            elif cached := cache.find(executor, reference.primitive_descriptor):
                resolved[index] = cached
            else:
                builds.append((index, reference.primitive_descriptor))
        if builds:
            await asyncio.gather(*(build(*each) for each in builds))
        return [resolved[index] for index in range(len(resolved))]

    def _send_with_copy(self, tenancy: Tenancy, call: Call, copy: Copy, on_reply: OnReply) -> None:
        def open_reader() -> transfers.Reader:
            source = Tenancy(tenancy.lease, self._runtime.executor(copy.source_executor_id))
            return transfers.Reader(source, copy.source_array)

        async def finish(accepted: PendingReply, copying: Awaitable[None]) -> None:
            outcomes = await asyncio.gather(accepted, copying, return_exceptions=True)
            errors = (each.to_proto() for each in outcomes if isinstance(each, Error))
            on_reply(Reply(error=next(errors, None)), b"")

        # The frees come last, as they may name the source.
        frees = Batch(frees=call.submit.batch.frees)
        call.submit.batch.ClearField("frees")
        accepted = tenancy.ask(call)
        copying = transfers.copy(transfers.Writer(tenancy, copy.array), open_reader)
        tenancy.send(Call(submit=Submit(batch=frees)))
        task = asyncio.create_task(finish(accepted, copying))
        self._copies.add(task)
        task.add_done_callback(self._copies.discard)


async def _take_turn(lease: Lease, batch: Batch) -> None:
    """Checks or fills in the batch's number, and waits for room in the backlog."""
    expected = lease.sequence + 1
    batch.sequence = batch.sequence or expected
    if batch.sequence != expected:
        kind = AlreadyExists if batch.sequence < expected else FailedPrecondition
        raise kind(f"batch {batch.sequence} came where {expected} was due", "BAD_SEQUENCE")
    await lease.backlog.has_room.wait()


def _answer_weight(batch: Batch) -> int:
    if not batch.query.HasField("read"):
        return limits.COMMAND_WEIGHT
    most = batch.query.read.max_bytes or limits.MAX_CHUNK_BYTES
    return limits.COMMAND_WEIGHT + min(most, limits.MAX_CHUNK_BYTES)


def _answer(mailbox: Mailbox, sequence: int, weight: int, reply: Reply, _: bytes) -> None:
    notice = Notice(answer=reply.answer)
    notice.answer.sequence = sequence
    if reply.HasField("error"):
        notice.answer.error.CopyFrom(reply.error)
    mailbox.fulfil(notice, weight)
