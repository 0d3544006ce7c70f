"""ServerService."""

import os
import time
from importlib.metadata import version

from deviced.common import limits
from deviced.v1 import server_pb2 as pb
from deviced_server.core import timeline
from deviced_server.core.identity import caller
from deviced_server.core.runtime import Runtime
from deviced_server.rpc.handlers import Send


class ServerService:
    def __init__(self, runtime: Runtime, task_name: str) -> None:
        self._runtime = runtime
        self.info = pb.GetServerInfoResponse(
            version=version("deviced"),
            pid=os.getpid(),
            task_name=task_name,
            limits={k.lower(): v for k, v in vars(limits).items() if k.startswith("MAX_")},
        )
        self._started = time.monotonic()

    async def GetServerInfo(self, request: pb.GetServerInfoRequest) -> pb.GetServerInfoResponse:
        self.info.uptime_seconds = time.monotonic() - self._started
        return self.info

    async def RecordTimeline(
        self, request: pb.RecordTimelineRequest, send: Send[pb.RecordTimelineResponse]
    ) -> None:
        limits.check_seconds("a timeline", request.seconds, limits.MAX_TIMELINE_SECONDS)
        async for spans in timeline.record(self._runtime, caller.get(), request.seconds):
            await send(spans)
