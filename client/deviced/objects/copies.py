"""Copies an array to another executor: within the server, or through this process."""

from typing import TYPE_CHECKING, Any

from deviced.common.errors import InvalidArgument
from deviced.objects import downloads, uploads
from deviced.objects.array import Array
from deviced.v1.queue_pb2 import Copy

if TYPE_CHECKING:
    from deviced.objects.stream import Stream


def copy(stream: "Stream[Any]", source: Array) -> Array:
    origin, handle, session = source._tenancy, source._live_handle(), stream._session
    if origin.session.transport.blocks != session.transport.blocks:
        raise InvalidArgument("one of these clients is asyncio's, and one is not", "FOREIGN_HANDLE")
    array, command = stream._declare(source._spec)
    command.upload.chunked = True
    if origin.session is session:
        session.outbox.flush(frees=False)  # The source's command must go first.
        query = Copy(array=array._handle, source_executor_id=origin.id, source_array=handle)
        stream._queue.copy(command, query)
    else:
        after = stream._queue.send(command)
        session.transport.start(
            uploads.send_chunks(stream._tenancy, command, after, _chunks(source))
        )
    stream._credit.spend(uploads.bulk_weight(array._spec))
    return array


async def _chunks(source: Array) -> uploads.Chunks:
    """It keeps the array until the last of them."""
    async for chunk in downloads.chunks_from(source._tenancy, source._live_handle()):
        yield chunk
