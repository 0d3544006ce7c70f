"""ExecutorService."""

from deviced.v1 import executor_pb2 as pb
from deviced_server.core.executor import key_of
from deviced_server.core.runtime import Runtime


class ExecutorService:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def GetOrCreateExecutor(
        self, request: pb.GetOrCreateExecutorRequest
    ) -> pb.GetOrCreateExecutorResponse:
        executor = await self._runtime.get_or_create_executor(request.device, request.sandbox)
        return pb.GetOrCreateExecutorResponse(executor=executor.info)

    async def GetExecutor(self, request: pb.GetExecutorRequest) -> pb.GetExecutorResponse:
        key = key_of(self._runtime.devices.lookup(request.device), request.sandbox)
        return pb.GetExecutorResponse(executor=self._runtime.executors.get(key).info)

    async def ListExecutors(self, request: pb.ListExecutorsRequest) -> pb.ListExecutorsResponse:
        return pb.ListExecutorsResponse(executors=[each.info for each in self._runtime.executors])

    async def GetExecutorStats(
        self, request: pb.GetExecutorStatsRequest
    ) -> pb.GetExecutorStatsResponse:
        executor = await self._runtime.executor_in(request.scope)
        return pb.GetExecutorStatsResponse(stats=(await executor.stats()).totals)

    async def CloseExecutor(self, request: pb.CloseExecutorRequest) -> pb.CloseExecutorResponse:
        await self._runtime.executor(request.executor_id).link.close("was closed on request")
        return pb.CloseExecutorResponse()
