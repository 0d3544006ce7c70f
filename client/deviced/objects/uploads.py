"""Sends NumPy arrays to a device: inside a batch, through shared memory, or in chunks."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from deviced.common import chunks, limits, shared_memory
from deviced.common.errors import Error, InvalidArgument
from deviced.common.spec import Spec
from deviced.v1 import array_pb2, lease_pb2
from deviced.v1.queue_pb2 import Cancel, Command

if TYPE_CHECKING:
    from deviced.objects.tenancy import Tenancy

# Called with the number of bytes that have moved since its last call.
Progress = Callable[[int], object]
Chunks = AsyncGenerator[bytes | memoryview, None]

_INLINE_BYTES = 1 * limits.MIB
# Bytes outside a batch land in device memory, which has a limit of its own, so they weigh less.
_BULK_BYTES_PER_WEIGHT = 32


def as_host_array(value: ArrayLike) -> NDArray[Any]:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidArgument(
            "a masked array would lose its mask; upload its .filled()", "BAD_ARRAY"
        )
    try:
        return np.asarray(value)
    except ValueError as cause:
        message = f"this {type(value).__name__} is no array: {cause}"
        raise InvalidArgument(message, "BAD_ARRAY") from None


def bulk_weight(spec: Spec) -> int:
    return limits.COMMAND_WEIGHT + spec.nbytes // _BULK_BYTES_PER_WEIGHT


def upload(
    tenancy: "Tenancy",
    command: Command,
    host: NDArray[Any],
    spec: Spec,
    progress: Progress | None,
) -> int:
    """Completes and queues an Upload command, and returns what it weighs against credit."""
    queue, regions, transport = tenancy.queue, tenancy.regions, tenancy.session.transport
    if regions and (region := regions.take(spec.nbytes, for_download=False)):
        shared_memory.copy(np.ndarray(spec.shape, spec.dtype, region.bytes), host)
        command.upload.region = region.handle
        regions.await_release(region)
        queue.add(command)
        weight = bulk_weight(spec)
    elif spec.nbytes <= _INLINE_BYTES:
        command.upload.data = host.astype(spec.dtype, copy=False).tobytes()
        queue.add(command, weight := limits.COMMAND_WEIGHT + spec.nbytes)
    else:
        if not transport.blocks:
            host = host.astype(spec.dtype, order="C")  # A snapshot, as it is sent later.
        command.upload.chunked = True
        source = chunks_of(host, spec, progress)
        transport.start(send_chunks(tenancy, command, queue.send(command), source))
        return bulk_weight(spec)
    if progress is not None:
        progress(spec.nbytes)
    return weight


async def chunks_of(host: NDArray[Any], spec: Spec, progress: Progress | None) -> Chunks:
    # The iterator gathers strided and byte-swapped data a chunk at a time.
    parts = np.nditer(  # type: ignore[call-overload]
        host,
        ["external_loop", "buffered"],
        [["readonly", "contig"]],
        [spec.dtype],
        order="C",
        buffersize=limits.MAX_CHUNK_BYTES // spec.dtype.itemsize,
    )
    complaint = None
    for part in parts:
        yield shared_memory.bytes_of(part).data
        try:
            if progress is not None and complaint is None:
                progress(part.nbytes)
        except Exception as raised:  # It must not cut the upload off.
            complaint = raised
    if complaint is not None:
        raise complaint


async def send_chunks(tenancy: "Tenancy", command: Command, after: int, source: Chunks) -> None:
    """Fills the array that the command, in the batch `after`, has declared."""
    session = tenancy.session
    complaints: list[Exception] = []

    async def requests() -> AsyncIterator[bytes]:
        scope = lease_pb2.Scope(lease_id=session.lease_id, executor_id=tenancy.id, after=after)
        yield array_pb2.UploadRequest(scope=scope, array=command.upload.array).SerializeToString()
        try:
            async for chunk in source:
                yield chunks.UPLOAD.wrap(chunk)
        except Exception as complaint:  # gRPC would swallow it.
            complaints.append(complaint)
            if isinstance(complaint, Error):
                yield array_pb2.UploadRequest(abandon=str(complaint)).SerializeToString()

    try:
        await tenancy.call(session.transport.bulk.upload, session.transport.as_requests(requests()))
    except BaseException as failure:
        # Otherwise the stream would wait for the bytes for ever.
        if not (is_known := _has_failed_the_array(failure)) and tenancy.queue.failure is None:
            cause = f"its upload failed: {str(failure) or type(failure).__name__}"
            tenancy.queue.add(Command(stream=command.stream, cancel=Cancel(cause=cause)))
        if not (is_known and complaints):
            raise
    if complaints:
        raise complaints[0]


def _has_failed_the_array(failure: BaseException) -> bool:
    """Not so if the server never heard of the call, or turned it away before reading it."""
    if not isinstance(failure, Error) or failure.reason == failure.code.name:
        return False
    return failure.metadata.get("quota") not in ("buffer_bytes", "calls")
