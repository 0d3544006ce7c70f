"""Sends NumPy arrays to a device: inside a batch, through shared memory, or in chunks."""

from collections.abc import Callable, Iterator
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
        transport.start(send_chunks(tenancy, command, queue.send(command), host, spec, progress))
        return bulk_weight(spec)
    if progress is not None:
        progress(spec.nbytes)
    return weight


async def send_chunks(
    tenancy: "Tenancy",
    command: Command,
    after: int,
    host: NDArray[Any],
    spec: Spec,
    progress: Progress | None,
) -> None:
    session = tenancy.session
    complaints: list[Exception] = []

    def requests() -> Iterator[bytes]:
        scope = lease_pb2.Scope(lease_id=session.lease_id, executor_id=tenancy.id, after=after)
        yield array_pb2.UploadRequest(scope=scope, array=command.upload.array).SerializeToString()
        # The iterator gathers strided and byte-swapped data a chunk at a time.
        parts = np.nditer(  # type: ignore[call-overload]
            host,
            ["external_loop", "buffered"],
            [["readonly", "contig"]],
            [spec.dtype],
            order="C",
            buffersize=limits.MAX_CHUNK_BYTES // spec.dtype.itemsize,
        )
        for part in parts:
            yield chunks.UPLOAD.wrap(shared_memory.bytes_of(part).data)
            try:
                if progress is not None and not complaints:
                    progress(part.nbytes)
            except Exception as complaint:  # gRPC would swallow it, and cut the upload off.
                complaints.append(complaint)

    try:
        await tenancy.call(session.transport.bulk.upload, requests())
    except BaseException as failure:
        # Unless the server itself refused, it may not have heard of the call, and the stream
        # would wait for ever.
        was_refused = isinstance(failure, Error) and failure.reason != failure.code.name
        if not was_refused and tenancy.queue.failure is None:
            tenancy.queue.add(Command(stream=command.stream, cancel=Cancel()))
        raise
    if complaints:
        raise complaints[0]
