"""FusionService."""

from deviced.common import limits
from deviced.v1 import fusion_pb2 as pb
from deviced.v1.primitive_pb2 import GraphDescriptor
from deviced_server.core.identity import caller
from deviced_server.executor.link_pb2 import AnalysisKey, Call, Explain, NewAnalyses
from deviced_server.rpc.forwarder import Forwarder


class FusionService(Forwarder):
    async def Explain(self, request: pb.ExplainRequest) -> pb.ExplainResponse:
        place = (await self._runtime.executor_in(request.scope)).compartment(caller.get())
        wanted = Explain(graph=_encoded(request.graph), measure=request.measure, terms=place.terms)
        async with place.identity.building():
            if request.scope.lease_id:
                return (await self._ask(request.scope, Call(explain=wanted))).explanation
            return (await place.executor.link.ask(Call(explain=wanted))).explanation

    async def CreateFusionAnalyses(
        self, request: pb.CreateFusionAnalysesRequest
    ) -> pb.CreateFusionAnalysesResponse:
        graph = _encoded(request.graph)
        wanted = NewAnalyses(handle=request.analyses, graph=graph, capacity=request.capacity)
        async with caller.get().building():
            await self._ask(request.scope, Call(new_analyses=wanted))
        return pb.CreateFusionAnalysesResponse()

    async def GetFusionAnalysis(
        self, request: pb.GetFusionAnalysisRequest
    ) -> pb.GetFusionAnalysisResponse:
        key = AnalysisKey(handle=request.analyses, instructions=[request.instruction])
        if request.HasField("consumer"):
            key.instructions.append(request.consumer)
        reply = await self._ask(request.scope, Call(get_analysis=key))
        return pb.GetFusionAnalysisResponse(analysis=reply.analysis)

    async def InvalidateFusionAnalysis(
        self, request: pb.InvalidateFusionAnalysisRequest
    ) -> pb.InvalidateFusionAnalysisResponse:
        key = AnalysisKey(handle=request.analyses, instructions=[request.instruction])
        await self._ask(request.scope, Call(invalidate_analysis=key))
        return pb.InvalidateFusionAnalysisResponse()

    async def ClearFusionAnalyses(
        self, request: pb.ClearFusionAnalysesRequest
    ) -> pb.ClearFusionAnalysesResponse:
        await self._ask(request.scope, Call(clear_analyses=request.analyses))
        return pb.ClearFusionAnalysesResponse()

    async def GetFusionAnalysesStats(
        self, request: pb.GetFusionAnalysesStatsRequest
    ) -> pb.GetFusionAnalysesStatsResponse:
        reply = await self._ask(request.scope, Call(get_analyses_stats=request.analyses))
        return pb.GetFusionAnalysesStatsResponse(stats=reply.analyses_stats)


def _encoded(graph: GraphDescriptor) -> bytes:
    encoded = graph.SerializeToString()
    limits.check_count("bytes in a graph", len(encoded), limits.MAX_GRAPH_BYTES)
    return encoded
