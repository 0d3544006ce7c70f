"""ArrayService."""

import contextlib
from collections.abc import AsyncIterator

from deviced.common import chunks, limits
from deviced.common.errors import Cancelled
from deviced.v1 import array_pb2 as pb
from deviced_server.core import transfers
from deviced_server.core.identity import caller
from deviced_server.core.runtime import Runtime
from deviced_server.rpc.handlers import Requests, Send, first_of, parse

_OUTFLOW_WEIGHT = 4 * limits.MAX_CHUNK_BYTES


class ArrayService:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def Upload(self, requests: Requests[pb.UploadRequest]) -> pb.UploadResponse:
        first = await first_of(requests)

        async def source(_: pb.ArraySpec) -> AsyncIterator[bytes | memoryview]:
            yield _data_of(first)
            while (encoded := await requests.next_encoded()) is not None:
                yield chunks.UPLOAD.unwrap(encoded) or _data_of(parse(pb.UploadRequest, encoded))

        async with self._runtime.tenancy(first.scope) as tenancy:
            await transfers.Writer(tenancy, first.array).fill(source)
        return pb.UploadResponse()

    async def Download(self, request: pb.DownloadRequest, send: Send[bytes]) -> None:
        async with self._runtime.tenancy(request.scope) as tenancy:
            with contextlib.closing(transfers.Reader(tenancy, request.array)) as reader:
                # Messages that are joined end to end read as one.
                head = pb.DownloadResponse(spec=await reader.spec()).SerializeToString()
                with caller.get().buffering(min(2 * await reader.size_bytes(), _OUTFLOW_WEIGHT)):
                    async for chunk in reader.chunks():
                        await send(head + chunk if head else chunk)
                        head = b""


def _data_of(request: pb.UploadRequest) -> bytes:
    if request.abandon:
        raise Cancelled(f"the upload was given up: {request.abandon}", "ABANDONED")
    return request.data
