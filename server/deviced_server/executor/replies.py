"""How the server awaits an executor's replies."""

import asyncio
import io
from collections.abc import Callable, Generator
from typing import Any

from deviced.common.errors import Error
from deviced_server.executor.link_pb2 import Reply

# Takes the reply and its frame's payload.
OnReply = Callable[[Reply, bytes], None]


class PendingReply:
    """Awaiting it gives the reply or raises its error. Dropping it is harmless."""

    memfd: io.FileIO  # If the reply has one.

    def __init__(self) -> None:
        self.payload = b""
        self._reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()

    def __call__(self, reply: Reply, payload: bytes) -> None:
        if not self._reply.cancelled():
            self.payload = payload
            self._reply.set_result(reply)

    def __await__(self) -> Generator[Any, None, Reply]:
        reply = yield from self._reply.__await__()
        if reply.HasField("error"):
            raise Error.from_proto(reply.error)
        return reply
