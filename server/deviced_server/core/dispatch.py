"""Takes a lease's batches in order, resolves their primitives, and forwards them.

The commands themselves are never read here: that is the executor's work, on another core.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable
from functools import partial

from deviced.common import background, limits
from deviced.common.errors import (
    AlreadyExists,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
)
from deviced.v1.primitive_pb2 import PrimitiveDescriptor
from deviced.v1.queue_pb2 import Answer, Batch, Notice, PrimitiveReference, Rejection
from deviced_server.core import transfers
from deviced_server.core.lease import Lease
from deviced_server.core.mailbox import Mailbox
from deviced_server.core.runtime import Runtime
from deviced_server.core.tenancy import Tenancy
from deviced_server.executor.frames import ATTACHED_BATCH, CONFIRMED_BATCH
from deviced_server.executor.link import Pin
from deviced_server.executor.link_pb2 import Reply
from deviced_server.executor.replies import OnReply, PendingReply

_BUILDS_AT_ONCE = 16


class Dispatcher:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def enqueue(self, lease: Lease, batch: Batch) -> Answer:
        """Returns the query's answer, or raises the batch's first error."""
        lease.check_detached()
        lease.identity.check_buffers(weight := _answer_weight(batch))
        async with lease.submitting:
            await lease.backlog.has_room.wait()
            _check_sequence(lease, batch)
            await self._forward(lease, batch, CONFIRMED_BATCH, pending := PendingReply())
        lease.backlog.add_reply_bytes(weight)
        try:
            answer = (await pending).answer
        finally:
            lease.backlog.add_reply_bytes(-weight)
        answer.sequence = batch.sequence
        return answer

    async def post(self, lease: Lease, batch: Batch, mailbox: Mailbox) -> None:
        """Returns once the batch is on its way. Its answer and its errors go to the mailbox.

        The caller holds `lease.submitting`.
        """
        if mailbox.is_resumable and 0 < batch.sequence <= lease.sequence:
            return
        if not lease.backlog.has_room.is_set():
            await lease.backlog.has_room.wait()
        _check_sequence(lease, batch)
        on_reply = None
        if batch.HasField("query"):
            try:
                lease.identity.check_buffers(weight := _answer_weight(batch))
                on_reply = partial(mailbox.answer, batch.sequence)
            except Error as error:  # Its commands and frees still count.
                batch.ClearField("query")
                mailbox.refuse(batch.sequence, error)
        try:
            await self._forward(lease, batch, ATTACHED_BATCH, on_reply)
        except Error as error:
            rejection = Rejection(sequence=batch.sequence, error=error.to_proto())
            mailbox.post(Notice(rejection=rejection))
            if on_reply is not None:
                mailbox.refuse(batch.sequence, error)
        else:
            if on_reply is not None:  # No reply can come before this task next waits.
                mailbox.promise(batch.sequence, weight)

    async def _forward(
        self, lease: Lease, batch: Batch, kind: int, on_reply: OnReply | None
    ) -> None:
        """A batch that is refused still uses up its number. One that is cancelled does not."""
        try:
            encoded = batch.SerializeToString()
            if len(encoded) > limits.MAX_BATCH_COMMANDS:  # Each item takes a byte at least.
                limits.check_count("commands", len(batch.commands), limits.MAX_BATCH_COMMANDS)
                limits.check_count("primitives", len(batch.primitives), limits.MAX_BATCH_COMMANDS)
                limits.check_count("frees", len(batch.frees), limits.MAX_BATCH_FREES)
            tenancy = lease.tenancy(self._runtime.executor(batch.executor_id))
            tenancy.executor.last_worked = time.monotonic()
            if not tenancy.executor.link.writable.is_set():
                await tenancy.executor.link.writable.wait()
            # The list keeps each primitive alive until the batch is sent, evicted or not.
            pins = [self._find(tenancy, each) for each in batch.primitives[:]]
            if None in pins:
                await self._build_missing(tenancy, batch, pins)
            numbers = [pin.number for pin in pins if pin]
            if on_reply is not None and batch.query.HasField("copy"):
                self._send_with_copy(tenancy, batch, numbers, kind, on_reply)
            else:
                tenancy.send_batch(encoded, numbers, kind, on_reply)
            if tenancy.primitives:
                for handle in batch.frees[:]:
                    tenancy.primitives.pop(handle, None)
        except Error:
            lease.advance()
            raise
        lease.advance()

    def _find(self, tenancy: Tenancy, reference: PrimitiveReference) -> Pin | None:
        """Returns None on a cache miss."""
        if handle := reference.held:
            if handle in tenancy.primitives:
                return tenancy.primitives[handle].pin
            message = f"this lease holds no primitive {handle} on this executor"
            return tenancy.executor.pin_failure(NotFound(message, "UNKNOWN_HANDLE"))
        cached = self._runtime.primitives.find(tenancy.compartment, reference.primitive_descriptor)
        return None if cached is None else cached.pin

    async def _build_missing(self, tenancy: Tenancy, batch: Batch, pins: list[Pin | None]) -> None:
        """A failed build fails only the commands that run it."""
        executor, cache = tenancy.executor, self._runtime.primitives

        async def build(index: int, descriptor: PrimitiveDescriptor) -> None:
            try:
                primitive, _ = await cache.get_or_create(tenancy.compartment, descriptor)
                pins[index] = primitive.pin
            except Error as error:
                pins[index] = executor.pin_failure(error)

        missing = (index for index, pin in enumerate(pins) if pin is None)
        while some := list(itertools.islice(missing, _BUILDS_AT_ONCE)):
            await asyncio.gather(
                *(build(i, batch.primitives[i].primitive_descriptor) for i in some)
            )

    def _send_with_copy(
        self, tenancy: Tenancy, batch: Batch, pins: list[int], kind: int, on_reply: OnReply
    ) -> None:
        copy = batch.query.copy

        def open_reader() -> transfers.Reader:
            if (copy.source_executor_id, copy.source_array) == (batch.executor_id, copy.array):
                raise InvalidArgument("an array cannot be a copy of itself", "BAD_COMMAND")
            source = tenancy.lease.tenancy(self._runtime.executor(copy.source_executor_id))
            return transfers.Reader(source, copy.source_array)

        async def finish(accepted: PendingReply, copying: Awaitable[None]) -> None:
            outcomes = await asyncio.gather(accepted, copying, return_exceptions=True)
            errors = (each.to_proto() for each in outcomes if isinstance(each, Error))
            on_reply(Reply(error=next(errors, None)), b"")

        # The frees come last, as they may name the source.
        commands = Batch(sequence=batch.sequence, commands=batch.commands)
        tenancy.send_batch(commands.SerializeToString(), pins, kind, accepted := PendingReply())
        copying = transfers.copy(transfers.Writer(tenancy, copy.array), open_reader)
        tenancy.free(batch.frees)
        background.start(finish(accepted, copying))


def _check_sequence(lease: Lease, batch: Batch) -> None:
    """Fills in a number that was left out."""
    expected = lease.sequence + 1
    if (given := batch.sequence) == 0:
        batch.sequence = expected
    elif given != expected:
        kind = AlreadyExists if given < expected else FailedPrecondition
        raise kind(f"batch {given} came where {expected} was due", "BAD_SEQUENCE")


def _answer_weight(batch: Batch) -> int:
    read = batch.query.read
    if read.region or not read.array:
        return limits.COMMAND_WEIGHT
    return limits.COMMAND_WEIGHT + limits.read_bytes(read.max_bytes)
