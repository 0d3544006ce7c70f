"""Fetches a device's arrays: inside an answer, through shared memory, or in chunks."""

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from deviced.common import chunks, limits, shared_memory
from deviced.common.errors import Error, InvalidArgument
from deviced.common.spec import Spec
from deviced.objects.uploads import Chunks, Progress
from deviced.session.regions import MIN_REGION_BYTES, Region, Regions
from deviced.v1 import array_pb2

if TYPE_CHECKING:
    from deviced.objects.tenancy import Tenancy

_MAX_RESERVED_BYTES = 8 * limits.MIB


async def download(
    tenancy: "Tenancy", array: int, spec: Spec, out: NDArray[Any] | None, progress: Progress | None
) -> NDArray[Any]:
    if out is not None:
        _check_out(out, spec)
    is_crowded = spec.nbytes * tenancy.session.outbox.unanswered > _MAX_RESERVED_BYTES
    if spec.nbytes < MIN_REGION_BYTES and not is_crowded:
        return await _read_inline(tenancy, array, spec, out, progress)
    regions, fits_an_answer = tenancy.regions, spec.nbytes <= limits.MAX_READ_BYTES
    with tenancy.queue.holding(array):
        if is_crowded and (regions or fits_an_answer):
            # A Read reserves room for its bytes until the array is done, even if its caller leaves.
            await tenancy.session.answer(tenancy.queue.sync(array))
        if regions and (region := regions.take(spec.nbytes, for_download=True)):
            # If this wait is cut short, the region is dropped: the executor may yet write to it.
            reading = tenancy.queue.read(array, region=region.handle)
            await tenancy.session.answer(reading)
            return _reported(_take_out(regions, region, spec, out), progress)
        if fits_an_answer:
            return await _read_inline(tenancy, array, spec, out, progress)
        is_direct = out is not None and out.flags.c_contiguous and out.dtype == spec.dtype
        result = out if out is not None and is_direct else np.empty(spec.shape, spec.dtype)
        await _receive_chunks(tenancy, array, np.asarray(result), progress)
        return result if out is None or is_direct else _deliver(result, out)


async def if_small(tenancy: "Tenancy", array: int) -> NDArray[Any] | None:
    """Fetches an array of unknown spec in one round trip, unless it proves too large for that."""
    if tenancy.session.outbox.unanswered * limits.MAX_READ_BYTES > _MAX_RESERVED_BYTES:
        return None
    try:
        answer = await tenancy.session.answer(tenancy.queue.read(array))
    except Error as error:
        if error.reason != "OVER_LIMIT" and error.metadata.get("quota") != "buffer_bytes":
            raise
        return None
    shape, dtype, _ = Spec.from_proto(answer.spec)
    return np.ndarray(shape, dtype, answer.data).copy()


async def _read_inline(
    tenancy: "Tenancy", array: int, spec: Spec, out: NDArray[Any] | None, progress: Progress | None
) -> NDArray[Any]:
    shape, dtype, nbytes = spec
    answer = await tenancy.session.answer(tenancy.queue.read(array, nbytes or 1))
    return _reported(_deliver(np.ndarray(shape, dtype, answer.data), out), progress)


def _take_out(
    regions: Regions, region: Region, spec: Spec, out: NDArray[Any] | None
) -> NDArray[Any]:
    if out is None and (kept := regions.hand_over(region)) is not None:
        return np.ndarray(spec.shape, spec.dtype, kept)
    result = np.empty(spec.shape, spec.dtype) if out is None else out
    shared_memory.copy(np.asarray(result), np.ndarray(spec.shape, spec.dtype, region.bytes))
    regions.give_back(region)
    return result


def _reported(result: NDArray[Any], progress: Progress | None) -> NDArray[Any]:
    if progress is not None:
        progress(result.nbytes)
    return result


def _deliver(received: NDArray[Any], out: NDArray[Any] | None) -> NDArray[Any]:
    if out is None:
        return received.copy()
    np.copyto(out, received)
    return out


async def chunks_from(tenancy: "Tenancy", array: int) -> Chunks:
    session = tenancy.session
    request = array_pb2.DownloadRequest(scope=tenancy.scope(), array=array)
    await session.until_attached(tenancy.queue)
    with session.responses(session.transport.bulk.download, request, tenancy.queue) as read:
        while (encoded := await read()) is not None:
            yield (
                chunks.DOWNLOAD.unwrap(encoded)
                or array_pb2.DownloadResponse.FromString(encoded).data
            )


async def _receive_chunks(
    tenancy: "Tenancy", array: int, into: NDArray[Any], progress: Progress | None
) -> None:
    unfilled = shared_memory.bytes_of(into).data
    async with contextlib.aclosing(chunks_from(tenancy, array)) as source:
        async for data in source:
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
