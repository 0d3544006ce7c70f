"""ServerService."""

import os
import time
from importlib.metadata import version

from deviced.common import limits
from deviced.v1 import server_pb2 as pb


class ServerService:
    def __init__(self, task_name: str) -> None:
        self._task_name = task_name
        self._version = version("deviced")
        self._started = time.monotonic()

    async def GetServerInfo(self, request: pb.GetServerInfoRequest) -> pb.GetServerInfoResponse:
        return pb.GetServerInfoResponse(
            version=self._version,
            pid=os.getpid(),
            task_name=self._task_name,
            uptime_seconds=time.monotonic() - self._started,
            limits={k.lower(): v for k, v in vars(limits).items() if k.startswith("MAX_")},
        )
