"""ExecutorService."""

from deviced.common import limits
from deviced.v1 import executor_pb2 as pb
from deviced.v1.identity_pb2 import ROLE_ADMIN, ROLE_CODE
from deviced_server.core.executor import key_of
from deviced_server.core.identity import caller
from deviced_server.core.runtime import Runtime


class ExecutorService:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def GetOrCreateExecutor(
        self, request: pb.GetOrCreateExecutorRequest
    ) -> pb.GetOrCreateExecutorResponse:
        if sandbox_of := caller.get() if request.sandbox else None:
            sandbox_of.need(ROLE_CODE, "a sandbox")
        executor = await self._runtime.get_or_create_executor(request.device, sandbox_of)
        return pb.GetOrCreateExecutorResponse(executor=executor.info)

    async def GetExecutor(self, request: pb.GetExecutorRequest) -> pb.GetExecutorResponse:
        device = self._runtime.devices.lookup(request.device)
        key = key_of(device, caller.get() if request.sandbox else None)
        return pb.GetExecutorResponse(executor=self._runtime.executors.get(key).info)

    async def ListExecutors(self, request: pb.ListExecutorsRequest) -> pb.ListExecutorsResponse:
        seen = (each.info for each in self._runtime.executors if each.is_seen_by(caller.get()))
        return pb.ListExecutorsResponse(executors=seen)

    async def GetExecutorStats(
        self, request: pb.GetExecutorStatsRequest
    ) -> pb.GetExecutorStatsResponse:
        executor = await self._runtime.executor_in(request.scope)
        return pb.GetExecutorStatsResponse(stats=(await executor.stats()).totals)

    async def CloseExecutor(self, request: pb.CloseExecutorRequest) -> pb.CloseExecutorResponse:
        if not (executor := self._runtime.executor(request.executor_id)).sandbox_of:
            caller.get().need(ROLE_ADMIN, "closing a shared executor")
        await executor.link.close("was closed on request")
        return pb.CloseExecutorResponse()

    async def DrainDevice(self, request: pb.DrainDeviceRequest) -> pb.DrainDeviceResponse:
        limits.check_seconds("a deadline", request.deadline_seconds, limits.MAX_LEASE_SECONDS)
        device = self._runtime.devices.lookup(request.device)
        in_time = await self._runtime.drains.drain(device, request.deadline_seconds)
        return pb.DrainDeviceResponse(in_time=in_time)

    async def ResumeDevice(self, request: pb.ResumeDeviceRequest) -> pb.ResumeDeviceResponse:
        self._runtime.drains.resume(self._runtime.devices.lookup(request.device))
        return pb.ResumeDeviceResponse()
