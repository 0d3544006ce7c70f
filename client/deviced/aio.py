"""The client for asyncio programs: the same objects, whose waiting methods are awaited.

    async with deviced.aio.connect() as client:
        executor = await client.get_or_create_executor("cpu:0")
        stream = executor.create_stream()
        print(await stream.download(stream.run("add", [1, 2], 10)))

Queueing is not awaited and never blocks. A loop that queues without end should `await
stream.drain()`, as it would with an asyncio.StreamWriter.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

from deviced.objects import (
    client,
    cluster,
    container,
    event,
    executor,
    fusion,
    primitive_cache,
    stream,
)
from deviced.objects.mode import Async, Opening, spread
from deviced.session.asyncio_transport import AsyncioTransport
from deviced.session.connection import Connection, Options

__all__ = [
    "Client",
    "Cluster",
    "Container",
    "Event",
    "Executor",
    "FusionAnalyses",
    "PrimitiveCache",
    "Stream",
    "connect",
    "connect_cluster",
]

if TYPE_CHECKING:
    Client: TypeAlias = client.Client[Async]
    Cluster: TypeAlias = cluster.Cluster[Async]
    Container: TypeAlias = container.Container[Async]
    Event: TypeAlias = event.Event[Async]
    Executor: TypeAlias = executor.Executor[Async]
    FusionAnalyses: TypeAlias = fusion.FusionAnalyses[Async]
    PrimitiveCache: TypeAlias = primitive_cache.PrimitiveCache[Async]
    Stream: TypeAlias = stream.Stream[Async]
else:  # Plain classes, so that isinstance works.
    from deviced.public import (
        Client,
        Cluster,
        Container,
        Event,
        Executor,
        FusionAnalyses,
        PrimitiveCache,
        Stream,
    )


@spread(Options)
def connect(options: Options) -> Opening[Client]:
    """Like `deviced.connect`. Await the result, or use it in `async with`."""

    async def open_client() -> Client:
        return Client(await Connection.open(AsyncioTransport, options))

    return Opening(open_client)


def connect_cluster(
    spec: cluster.Spec, *, answer_timeout: float = cluster.ANSWER_SECONDS, **options: Any
) -> Opening[Cluster]:
    """Like `deviced.connect_cluster`. Await the result, or use it in `async with`."""

    async def open_cluster() -> Cluster:
        return Cluster(AsyncioTransport, spec, answer_timeout, options)

    return Opening(open_cluster)
