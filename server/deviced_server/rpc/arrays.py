"""ArrayService."""

import contextlib
from collections.abc import AsyncIterator

from deviced.v1 import array_pb2 as pb
from deviced_server.core import transfers
from deviced_server.core.runtime import Runtime
from deviced_server.rpc.handlers import Send, first_of


class ArrayService:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def Upload(self, requests: AsyncIterator[pb.UploadRequest]) -> pb.UploadResponse:
        first = await first_of(requests)

        async def chunks(_: pb.ArraySpec) -> AsyncIterator[bytes]:
            yield first.data
            async for request in requests:
                yield request.data

        async with self._runtime.tenancy(first.scope) as tenancy:
            await transfers.Writer(tenancy, first.array).fill(chunks)
        return pb.UploadResponse()

    async def Download(self, request: pb.DownloadRequest, send: Send[pb.DownloadResponse]) -> None:
        async with self._runtime.tenancy(request.scope) as tenancy:
            with contextlib.closing(transfers.Reader(tenancy, request.array)) as reader:
                spec: pb.ArraySpec | None = await reader.spec()
                async for chunk in reader.chunks():
                    await send(pb.DownloadResponse(spec=spec, data=chunk))
                    spec = None
