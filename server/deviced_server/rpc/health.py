"""Health checking. Anybody may call it, so what it keeps for callers is bounded."""

from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

_MOST_WATCHES = 256


class Health(health.aio.HealthServicer):
    def __init__(self, services: list[str]) -> None:
        super().__init__()
        self.services = [health.OVERALL_HEALTH, *services]
        self._watches = 0

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Any) -> Any:
        if self._watches >= _MOST_WATCHES:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many watches; use Check")
        if request.service not in self.services:  # The base class remembers each name for good.
            request = health_pb2.HealthCheckRequest(service="unknown")
        self._watches += 1
        try:
            await super().Watch(request, context)
        finally:
            self._watches -= 1
