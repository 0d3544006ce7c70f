"""Where a server is, and how to be let in."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc

from deviced.common import pinning
from deviced.common.address import (
    KEEPALIVE_OPTIONS,
    LARGE_FRAMES,
    Address,
    TcpAddress,
    default_address,
    parse_address,
)
from deviced.common.errors import DeadlineExceeded, Error, InvalidArgument, Unavailable
from deviced.common.status import from_status
from deviced.session import deadline
from deviced.session.threads import abandonable
from deviced.v1 import (
    array_pb2,
    container_pb2_grpc,
    device_pb2_grpc,
    event_pb2_grpc,
    executor_pb2_grpc,
    fusion_pb2_grpc,
    identity_pb2_grpc,
    lease_pb2_grpc,
    model_pb2_grpc,
    primitive_pb2_grpc,
    queue_pb2_grpc,
    server_pb2_grpc,
    stream_pb2_grpc,
)

_CONNECT_SECONDS = 20
_CLOSE_SECONDS = 5
_TRUST = re.compile(f"{pinning.PREFIX}.*|{pinning.PLAINTEXT}", re.IGNORECASE)
_OPTIONS = (
    LARGE_FRAMES,
    ("grpc.max_receive_message_length", -1),
    # A connection of its own, which ends when this client does.
    ("grpc.use_local_subchannel_pool", 1),
    # A command must never be sent twice, and gRPC would buffer each one in case.
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)


@dataclass(frozen=True)
class Endpoint:
    address: Address
    token: str = field(repr=False)
    ca: bytes | None = field(repr=False)
    trust: str = ""  # A fingerprint, or the word for plaintext.
    task: str = ""  # Its name in a cluster.

    @classmethod
    def resolve(
        cls,
        address: str | None,
        token: str | None,
        ca: str | os.PathLike[str] | bytes | None,
        task: str,
    ) -> Self:
        """Takes what is not given from DEVICED_ADDRESS, DEVICED_TOKEN and DEVICED_CA."""
        address = address or os.environ.get("DEVICED_ADDRESS")
        token = (token or os.environ.get("DEVICED_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidArgument("a token is made of printable ASCII characters", "BAD_TOKEN")
        ca = ca or os.environ.get("DEVICED_CA") or None
        trust = ""
        if isinstance(ca, str) and _TRUST.fullmatch(ca := ca.strip()):
            trust, ca = ca.lower(), None
            if trust != pinning.PLAINTEXT and not re.fullmatch(
                f"{pinning.PREFIX}[0-9a-f]{{64}}", trust
            ):
                raise InvalidArgument("a fingerprint is sha256: and 64 hex digits", "BAD_CA")
        if ca is not None and not isinstance(ca, bytes):
            try:
                ca = Path(ca).expanduser().read_bytes()
            except OSError as cause:
                raise InvalidArgument(
                    f"cannot read the CA certificate: {cause}", "BAD_CA"
                ) from None
        return cls(parse_address(address) if address else default_address(), token, ca, trust, task)

    @property
    def is_pinned(self) -> bool:
        return self.trust.startswith(pinning.PREFIX) and isinstance(self.address, TcpAddress)

    def with_certificate(self) -> Self:
        """It blocks."""
        assert isinstance(self.address, TcpAddress)
        with self.reaching():
            certificate = pinning.fetch(self.address, self.trust, deadline.left())
        return dataclasses.replace(self, ca=certificate)

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        """Bounds a first contact. Silence is `Unavailable`, unless the caller's time ran out."""
        try:
            with deadline.timeout(_CONNECT_SECONDS):
                yield
        except OSError as cause:  # DeadlineExceeded is one.
            error = self.unreachable(str(cause))
            raise (DeadlineExceeded(str(error)) if deadline.has_passed() else error) from None

    @property
    def metadata(self) -> tuple[tuple[str, str], ...] | None:
        is_needed = self.token and isinstance(self.address, TcpAddress)
        return (("authorization", f"Bearer {self.token}"),) if is_needed else None

    def open_channel(self, api: Any) -> Any:
        """`api` is `grpc` or `grpc.aio`. Beyond loopback, TLS is on unless it is turned off."""
        options: list[tuple[str, Any]] = [
            *_OPTIONS,
            ("grpc.enable_http_proxy", int(not self.address.is_local)),
        ]
        if isinstance(self.address, TcpAddress):
            options += KEEPALIVE_OPTIONS
            if self.is_pinned:
                options.append(("grpc.ssl_target_name_override", pinning.SERVER_NAME))
            if self.ca or not (self.address.is_local or self.trust):
                credentials = grpc.ssl_channel_credentials(self.ca)
                return api.secure_channel(self.address.target, credentials, options)
        return api.insecure_channel(self.address.target, options)

    def explain(self, failure: grpc.RpcError) -> Error:
        error = from_status(failure)
        return self.unreachable(str(error)) if error.reason == "UNAVAILABLE" else error

    def unreachable(self, detail: str) -> Error:
        cause = detail.rpartition("last error: ")[2]
        if self.task:
            message = f"{self.task}: no deviced server answers at {self.address} ({cause})"
            return Unavailable(message, task=self.task)
        hint = "start one with `deviced-server`, or point DEVICED_ADDRESS at one that is running"
        if isinstance(self.address, TcpAddress):
            hint += "; if it uses TLS, give its CA certificate or its fingerprint in DEVICED_CA"
        return Unavailable(f"no deviced server answers at {self.address}: {hint} ({cause})")


class Channel:
    """One connection, which gRPC makes again whenever it has dropped."""

    def __init__(self, endpoint: Endpoint, api: Any) -> None:
        self.endpoint = endpoint
        self._channel = endpoint.open_channel(api)

    @functools.cached_property
    def stubs(self) -> "Stubs":
        return Stubs(self._channel)

    @functools.cached_property
    def bulk(self) -> "BulkStubs":
        return BulkStubs(self._channel)

    async def close(self) -> None:
        if isinstance(self._channel, grpc.aio.Channel):
            await self._channel.close()
        else:  # It waits for bytes that are stuck on their way to a stopped server.
            with contextlib.suppress(TimeoutError):
                abandonable(self._channel.close).result(deadline.left(_CLOSE_SECONDS))


class BulkStubs:
    """ModelService; and ArrayService, with its chunks left encoded for `deviced.common.chunks`."""

    def __init__(self, channel: grpc.Channel) -> None:
        service = f"/{array_pb2.DESCRIPTOR.services_by_name['ArrayService'].full_name}"
        self.models = model_pb2_grpc.ModelServiceStub(channel)
        self.upload: Any = channel.stream_unary(f"{service}/Upload")
        self.download: grpc.UnaryStreamMultiCallable[array_pb2.DownloadRequest, bytes] = (
            channel.unary_stream(f"{service}/Download", array_pb2.DownloadRequest.SerializeToString)
        )


class Stubs:
    def __init__(self, channel: grpc.Channel) -> None:
        self.containers = container_pb2_grpc.ContainerServiceStub(channel)
        self.devices = device_pb2_grpc.DeviceServiceStub(channel)
        self.events = event_pb2_grpc.EventServiceStub(channel)
        self.executors = executor_pb2_grpc.ExecutorServiceStub(channel)
        self.fusion = fusion_pb2_grpc.FusionServiceStub(channel)
        self.identities = identity_pb2_grpc.IdentityServiceStub(channel)
        self.leases = lease_pb2_grpc.LeaseServiceStub(channel)
        self.primitives = primitive_pb2_grpc.PrimitiveServiceStub(channel)
        self.queue = queue_pb2_grpc.QueueServiceStub(channel)
        self.server = server_pb2_grpc.ServerServiceStub(channel)
        self.streams = stream_pb2_grpc.StreamServiceStub(channel)
