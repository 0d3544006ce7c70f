"""PrimitiveService."""

from deviced.common.errors import NotFound
from deviced.v1 import primitive_pb2 as pb
from deviced_server.core.executor import Executor
from deviced_server.core.primitive_cache import Primitive
from deviced_server.core.runtime import Runtime
from deviced_server.rpc.paging import numeric_key, page


class PrimitiveService:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._cache = runtime.primitives

    async def GetOrCreatePrimitive(
        self, request: pb.GetOrCreatePrimitiveRequest
    ) -> pb.GetOrCreatePrimitiveResponse:
        executor = await self._runtime.executor_in(request.scope)
        built = await self._cache.get_or_create(executor, request.primitive_descriptor)
        return self.respond(request, executor, *built)

    def respond(
        self,
        request: pb.GetOrCreatePrimitiveRequest,
        executor: Executor,
        primitive: Primitive,
        status: pb.CacheStatus.ValueType,
    ) -> pb.GetOrCreatePrimitiveResponse:
        self._hold(request, executor, primitive)
        return pb.GetOrCreatePrimitiveResponse(primitive=primitive.describe(), cache_status=status)

    async def GetPrimitive(self, request: pb.GetPrimitiveRequest) -> pb.GetPrimitiveResponse:
        executor = await self._runtime.executor_in(request.scope)
        primitive = await self._cache.get(executor, request.primitive_descriptor)
        if primitive is None:
            message = "the primitive is not cached; get_or_create_primitive builds it"
            raise NotFound(message, "NOT_CACHED")
        self._hold(request, executor, primitive)
        return pb.GetPrimitiveResponse(primitive=primitive.describe())

    async def HasPrimitive(self, request: pb.HasPrimitiveRequest) -> pb.HasPrimitiveResponse:
        executor = await self._runtime.executor_in(request.scope)
        return pb.HasPrimitiveResponse(
            cached=self._cache.has(executor, request.primitive_descriptor)
        )

    async def ListPrimitives(self, request: pb.ListPrimitivesRequest) -> pb.ListPrimitivesResponse:
        infos, token = page(
            {numeric_key(each.serial): each.describe() for each in self._cache},
            request,
            pb.Primitive.ByteSize,
        )
        return pb.ListPrimitivesResponse(primitives=infos, next_page_token=token)

    async def GetPrimitiveCacheStats(
        self, request: pb.GetPrimitiveCacheStatsRequest
    ) -> pb.GetPrimitiveCacheStatsResponse:
        return pb.GetPrimitiveCacheStatsResponse(stats=self._cache.stats())

    async def SetPrimitiveCacheCapacity(
        self, request: pb.SetPrimitiveCacheCapacityRequest
    ) -> pb.SetPrimitiveCacheCapacityResponse:
        self._cache.set_capacity(**{field.name: bound for field, bound in request.ListFields()})
        return pb.SetPrimitiveCacheCapacityResponse()

    async def ClearPrimitiveCache(
        self, request: pb.ClearPrimitiveCacheRequest
    ) -> pb.ClearPrimitiveCacheResponse:
        self._cache.clear()
        return pb.ClearPrimitiveCacheResponse()

    def _hold(
        self,
        request: pb.GetOrCreatePrimitiveRequest | pb.GetPrimitiveRequest,
        executor: Executor,
        primitive: Primitive,
    ) -> None:
        if request.hold:
            lease = self._runtime.leases.get(request.scope.lease_id)
            lease.tenancy(executor).hold(primitive, request.hold)
