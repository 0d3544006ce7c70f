"""Serves a runtime on its addresses, with health checking and reflection."""

import asyncio
import logging
import resource

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from deviced.common import limits
from deviced.common.address import KEEPALIVE_OPTIONS, LARGE_FRAMES, Address, UnixAddress
from deviced_server.core.identity import Identity
from deviced_server.core.runtime import Runtime
from deviced_server.rpc import listeners
from deviced_server.rpc.arrays import ArrayService
from deviced_server.rpc.auth import Guard
from deviced_server.rpc.containers import ContainerService
from deviced_server.rpc.devices import DeviceService
from deviced_server.rpc.executors import ExecutorService
from deviced_server.rpc.fusion import FusionService
from deviced_server.rpc.handlers import Context, Observe, service_handler
from deviced_server.rpc.health import Health
from deviced_server.rpc.identities import IdentityService
from deviced_server.rpc.lane import Lane
from deviced_server.rpc.leases import LeaseService
from deviced_server.rpc.models import ModelService
from deviced_server.rpc.primitives import PrimitiveService
from deviced_server.rpc.queue import QueueService
from deviced_server.rpc.server import ServerService
from deviced_server.rpc.streams import EventService, StreamService
from deviced_server.settings import Settings
from deviced_server.tls import Tls

_OPTIONS = (
    LARGE_FRAMES,
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),
    # Past 1,000 calls that wait to be started, gRPC would cancel anybody's at random.
    ("grpc.server.max_pending_requests", 4 * limits.MAX_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", 8 * limits.MAX_CALLS),
)
# A stopped process answers no ping, and must lose nothing.
_NEVER_PING = (("grpc.keepalive_time_ms", 2**31 - 1),)
_HANDSHAKE_MS = 10_000
_LAST_WORDS_SECONDS = 1.0


class Frontend:
    """Each address has a gRPC server of its own, so no TCP call can miss the guard."""

    def __init__(self, runtime: Runtime, settings: Settings, tls: Tls) -> None:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
        self._tls = tls
        self._runtime = runtime
        self._queue = QueueService(runtime)
        servicers = [
            server := ServerService(runtime, str(settings.task_name)),
            IdentityService(runtime.identities),
            DeviceService(runtime),
            ExecutorService(runtime),
            LeaseService(runtime, settings.lane),
            primitives := PrimitiveService(runtime),
            ModelService(runtime, primitives),
            FusionService(runtime),
            StreamService(runtime),
            EventService(runtime),
            self._queue,
            ArrayService(runtime),
            ContainerService(runtime),
        ]
        self._servicers = {f"deviced.v1.{type(each).__name__}": each for each in servicers}
        self._settings = settings
        self._group = runtime.identities.of_group(settings.socket_group)
        self.info = server.info
        self.info.ca = tls.ca
        self._observe: Observe = lambda method, code, seconds: None
        self._health = Health(list(self._servicers))
        self._servers: list[grpc.aio.Server | Lane] = []

    async def start(self) -> list[Address]:
        """Returns the addresses as bound."""
        for name in self._health.services:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        if self._settings.metrics:
            from deviced_server.rpc.metrics import Metrics  # Only those who use it pay for it.

            self._observe = (metrics := Metrics(self._runtime)).observe
            self.info.metrics_address = str(metrics.serve(self._settings.metrics))
        addresses = [await self._listen(address) for address in self._settings.listen]
        self.info.addresses.extend(map(str, addresses))
        return addresses

    async def report_not_serving(self) -> None:
        await self._health.enter_graceful_shutdown()

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop(_LAST_WORDS_SECONDS) for server in self._servers))

    async def _listen(self, address: Address) -> Address:
        identities, group = self._runtime.identities, self._settings.socket_group
        is_unix = isinstance(address, UnixAddress)
        guard = None
        if group or not is_unix:
            guard = Guard(identities, self._group if is_unix else None, self._observe)

        def identify(context: Context) -> Identity:
            """Again after the guard, as a token can be revoked while its request arrives."""
            return guard.identify(context.invocation_metadata()) if guard else identities.owner

        options = _OPTIONS + (_NEVER_PING if is_unix else KEEPALIVE_OPTIONS + _against_strangers())
        server = grpc.aio.server(options=options, interceptors=[guard] if guard else None)
        if isinstance(address, UnixAddress):
            listeners.bind_unix(server, address)
            if self._settings.lane:
                self._servers.append(Lane(self._runtime, self._queue, listeners.bind_lane(address)))
            if group:
                listeners.open_to_group(address, group)
        else:
            key_pair = self._tls.key_pair_for(address)
            tls = grpc.ssl_server_credentials([key_pair]) if key_pair else None
            address = listeners.bind_tcp(server, address, tls)
        find = descriptor_pool.Default().FindServiceByName
        server.add_generic_rpc_handlers(
            [
                service_handler(find(name), x, identify, self._observe)
                for name, x in self._servicers.items()
            ]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [*self._servicers, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        await server.start()
        self._servers.append(server)
        return address


def _against_strangers() -> tuple[tuple[str, int], ...]:
    """Anybody can connect, and must leave descriptors for executors and the Unix sockets."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (
        ("grpc.server_handshake_timeout_ms", _HANDSHAKE_MS),
        ("grpc.max_allowed_incoming_connections", min(2 * limits.MAX_LEASES, descriptors // 2)),
    )


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for each client that vanishes while it is being written to."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))
