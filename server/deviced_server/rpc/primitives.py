"""PrimitiveService."""

from deviced.common.errors import NotFound
from deviced.v1 import primitive_pb2 as pb
from deviced.v1.lease_pb2 import Scope
from deviced_server.core.compartment import Compartment
from deviced_server.core.identity import caller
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
        place = await self.place_of(request.scope)
        built = await self._cache.get_or_create(place, request.primitive_descriptor)
        return self.respond(request, place, *built)

    async def place_of(self, scope: Scope) -> Compartment:
        return (await self._runtime.executor_in(scope)).compartment(caller.get())

    def respond(
        self,
        request: pb.GetOrCreatePrimitiveRequest,
        place: Compartment,
        primitive: Primitive,
        status: pb.CacheStatus.ValueType,
    ) -> pb.GetOrCreatePrimitiveResponse:
        self._hold(request, place, primitive)
        return pb.GetOrCreatePrimitiveResponse(primitive=primitive.describe(), cache_status=status)

    async def GetPrimitive(self, request: pb.GetPrimitiveRequest) -> pb.GetPrimitiveResponse:
        place = await self.place_of(request.scope)
        primitive = await self._cache.get(place, request.primitive_descriptor)
        if primitive is None:
            message = "the primitive is not cached; get_or_create_primitive builds it"
            raise NotFound(message, "NOT_CACHED")
        self._hold(request, place, primitive)
        return pb.GetPrimitiveResponse(primitive=primitive.describe())

    async def HasPrimitive(self, request: pb.HasPrimitiveRequest) -> pb.HasPrimitiveResponse:
        place = await self.place_of(request.scope)
        return pb.HasPrimitiveResponse(cached=self._cache.has(place, request.primitive_descriptor))

    async def ListPrimitives(self, request: pb.ListPrimitivesRequest) -> pb.ListPrimitivesResponse:
        own = {numeric_key(x.serial): x for x in self._cache.of_identity(caller.get().key)}
        infos, token = page(own, request, lambda key: own[key].describe())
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
        place: Compartment,
        primitive: Primitive,
    ) -> None:
        if request.hold:
            lease = self._runtime.leases.get(request.scope.lease_id)
            lease.tenancy(place.executor).hold(primitive, request.hold)
