"""Moves NumPy arrays to and from a device: inside a batch if small, and in chunks otherwise."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from deviced.common import limits
from deviced.common.errors import Error, InvalidArgument
from deviced.common.spec import Spec
from deviced.v1 import array_pb2, lease_pb2, queue_pb2

if TYPE_CHECKING:
    from deviced.objects.executor import Executor

INLINE_BYTES = limits.MAX_CHUNK_BYTES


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
        raise InvalidArgument(
            f"this {type(value).__name__} is no array: {cause}", "BAD_ARRAY"
        ) from None


async def send_chunks(
    executor: "Executor[Any]", stream: int, array: int, host: NDArray[Any], spec: Spec, after: int
) -> None:
    session = executor._session

    def requests() -> Iterator[array_pb2.UploadRequest]:
        scope = lease_pb2.Scope(lease_id=session.lease_id, executor_id=executor.id, after=after)
        yield array_pb2.UploadRequest(scope=scope, array=array)
        # The iterator gathers strided and byte-swapped data a chunk at a time.
        chunks: Any = np.nditer(
            host,
            ["external_loop", "buffered"],
            op_dtypes=[spec.dtype],
            order="C",
            buffersize=limits.MAX_CHUNK_BYTES // spec.dtype.itemsize,
        )
        for chunk in chunks:
            yield array_pb2.UploadRequest(data=chunk.tobytes())

    try:
        await session.call(session.stubs.arrays.Upload, requests())
    except Error:
        raise
    except BaseException:
        # The server may not have heard of the call, and the stream would wait for ever.
        if executor._queue.failure is None:
            executor._queue.add(queue_pb2.Command(stream=stream, cancel=queue_pb2.Cancel()))
        raise


async def download(
    executor: "Executor[Any]",
    array: int,
    spec: Spec,
    out: NDArray[Any] | None,
    timeout: float | None,
) -> NDArray[Any]:
    if out is not None:
        _check_out(out, spec)
    session = executor._session
    if spec.nbytes <= INLINE_BYTES:
        query = queue_pb2.Query()
        query.read.array, query.read.max_bytes = array, spec.nbytes or 1
        answer = await session.answer(executor._queue.ask(query), timeout)
        received = np.ndarray(spec.shape, spec.dtype, answer.data)
        if out is None:
            return received.copy()
    else:
        is_direct = out is not None and out.flags.c_contiguous and out.dtype == spec.dtype
        received = out if out is not None and is_direct else np.empty(spec.shape, spec.dtype)
        await _receive_chunks(executor, array, np.asarray(received), timeout)
        if out is None or is_direct:
            return received
    np.copyto(out, received)
    return out


async def _receive_chunks(
    executor: "Executor[Any]", array: int, into: NDArray[Any], timeout: float | None
) -> None:
    session, unfilled = executor._session, into.reshape(-1).view(np.uint8).data
    request = array_pb2.DownloadRequest(scope=executor._scope(), array=array)
    with session.responses(session.stubs.arrays.Download, request, timeout) as read:
        while response := await read():
            data = response.data
            unfilled[: len(data)] = data
            unfilled = unfilled[len(data) :]
    if unfilled:
        raise Error(f"the download ended {len(unfilled):,} bytes short")


def _check_out(out: NDArray[Any], spec: Spec) -> None:
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise InvalidArgument("out must be a writable NumPy array", "BAD_ARRAY")
    if (found := Spec(out.shape, out.dtype)) != spec:
        raise InvalidArgument(f"out is {found}, and the array is {spec}", "BAD_ARRAY")
