"""Fetches a device's arrays: inside an answer, through shared memory, or in chunks."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from deviced.common import chunks, limits, shared_memory
from deviced.common.errors import Error, InvalidArgument
from deviced.common.spec import Spec
from deviced.objects.uploads import Progress
from deviced.session.regions import MIN_REGION_BYTES
from deviced.v1 import array_pb2

if TYPE_CHECKING:
    from deviced.objects.executor import Executor

_MAX_RESERVED_BYTES = 8 * limits.MIB


async def download(
    executor: "Executor[Any]",
    array: int,
    spec: Spec,
    out: NDArray[Any] | None = None,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> NDArray[Any]:
    if out is not None:
        _check_out(out, spec)
    session, queue, regions = executor._session, executor._queue, executor._regions
    shape, dtype, nbytes = spec
    if nbytes * session.outbox.unanswered > _MAX_RESERVED_BYTES and (
        regions or nbytes <= limits.MAX_READ_BYTES
    ):
        # A Read reserves room for its bytes until the array is done, even if its caller has left.
        await session.answer(queue.sync(array), timeout)
    is_shared = nbytes >= MIN_REGION_BYTES and regions is not None
    if is_shared and regions and (region := regions.take(nbytes, for_download=True)):
        # If this wait is cut short, the region is dropped: the executor may yet write to it.
        await session.answer(queue.read(array, region=region.handle), timeout)
        if out is None and (kept := regions.hand_over(region)) is not None:
            result = np.ndarray(shape, dtype, kept)
        else:
            result = np.empty(shape, dtype) if out is None else out
            shared_memory.copy(np.asarray(result), np.ndarray(shape, dtype, region.bytes))
            regions.give_back(region)
    elif nbytes <= limits.MAX_READ_BYTES:
        answer = await session.answer(queue.read(array, max_bytes=nbytes or 1), timeout)
        result = _deliver(np.ndarray(shape, dtype, answer.data), out)
    else:
        is_direct = out is not None and out.flags.c_contiguous and out.dtype == dtype
        result = out if out is not None and is_direct else np.empty(shape, dtype)
        await _receive_chunks(executor, array, np.asarray(result), timeout, progress)
        return result if out is None or is_direct else _deliver(result, out)
    if progress is not None:
        progress(nbytes)
    return result


def _deliver(received: NDArray[Any], out: NDArray[Any] | None) -> NDArray[Any]:
    if out is None:
        return received.copy()
    np.copyto(out, received)
    return out


async def _receive_chunks(
    executor: "Executor[Any]",
    array: int,
    into: NDArray[Any],
    timeout: float | None,
    progress: Progress | None,
) -> None:
    session, unfilled = executor._session, into.reshape(-1).view(np.uint8).data
    request = array_pb2.DownloadRequest(scope=executor._scope(), array=array)
    with session.responses(
        session.transport.bulk.download, request, timeout, executor._queue
    ) as read:
        while (encoded := await read()) is not None:
            data = (
                chunks.DOWNLOAD.unwrap(encoded)
                or array_pb2.DownloadResponse.FromString(encoded).data
            )
            unfilled[: len(data)] = data
            unfilled = unfilled[len(data) :]
            if progress is not None:
                progress(len(data))
    if unfilled:
        raise Error(f"the download ended {len(unfilled):,} bytes short")


def _check_out(out: NDArray[Any], spec: Spec) -> None:
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise InvalidArgument("out must be a writable NumPy array", "BAD_ARRAY")
    if (found := Spec(out.shape, out.dtype)) != spec:
        raise InvalidArgument(f"out is {found}, and the array is {spec}", "BAD_ARRAY")
