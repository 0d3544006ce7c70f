"""The server's one cache of built primitives."""

from deviced.common.errors import InvalidArgument
from deviced.objects.mode import Healing, Mode, waits
from deviced.objects.records import CacheEntry, CacheStats, record
from deviced.v1 import primitive_pb2 as pb


class PrimitiveCache(Healing[Mode]):
    @waits
    async def stats(self) -> CacheStats:
        """Returns the size, the bounds and the counters."""
        return await self._stats()

    @waits
    async def get_capacity(self) -> int:
        """Returns the bound on entries."""
        return (await self._stats()).capacity

    @waits
    async def set_capacity(self, capacity: int | None = None, *, bytes: int | None = None) -> None:
        """Bounds the entries, the bytes or both, and evicts the oldest. 0 turns the cache off."""
        try:
            request = pb.SetPrimitiveCacheCapacityRequest(capacity=capacity, byte_capacity=bytes)
        except (TypeError, ValueError) as cause:
            raise InvalidArgument(
                f"a capacity is a 64-bit integer: {cause}", "BAD_CAPACITY"
            ) from None
        await self._connection.call(self._stubs.primitives.SetPrimitiveCacheCapacity, request)

    @waits
    async def clear(self) -> None:
        """Evicts every entry. Primitives that are held or queued keep working."""
        await self._connection.call(
            self._stubs.primitives.ClearPrimitiveCache, pb.ClearPrimitiveCacheRequest()
        )

    @waits
    async def entries(self) -> list[CacheEntry]:
        """Lists this identity's cached primitives, in the order in which they were built."""
        from deviced.common.descriptors import descriptor_from_proto  # Late: it needs NumPy.

        pages = await self._connection.pages(
            self._stubs.primitives.ListPrimitives, pb.ListPrimitivesRequest()
        )
        return [
            record(CacheEntry, each, descriptor=descriptor_from_proto(each.primitive_descriptor))
            for page in pages
            for each in page.primitives
        ]

    def __repr__(self) -> str:
        return f"<PrimitiveCache of {self._session.transport.endpoint.address}>"

    async def _stats(self) -> CacheStats:
        request = pb.GetPrimitiveCacheStatsRequest()
        response = await self._connection.call(
            self._stubs.primitives.GetPrimitiveCacheStats, request
        )
        return record(CacheStats, response.stats)
