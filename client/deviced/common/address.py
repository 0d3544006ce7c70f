"""Where a server listens, and the connection settings on which both ends must agree."""

import ipaddress
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from deviced.common.errors import InvalidArgument, PermissionDenied
from deviced.common.lane import PATH_SUFFIX

_HOST_AND_PORT = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII | re.IGNORECASE)
_MAX_SOCKET_PATH_BYTES = 107 - len(PATH_SUFFIX)

# HTTP/2's own 16 KiB frames would cost a transfer about a tenth of its rate.
LARGE_FRAMES = ("grpc.http2.max_frame_size", 4 << 20)

# Pings find a TCP peer that vanished without a word. A Unix socket needs none: the kernel says so.
KEEPALIVE_MS = 30_000
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
)


@dataclass(frozen=True)
class UnixAddress:
    path: Path

    def __str__(self) -> str:
        return f"unix:{self.path}"

    @property
    def target(self) -> str:
        return f"unix:{quote(bytes(self.path))}"

    @property
    def lane_path(self) -> Path:
        return Path(f"{self.path}{PATH_SUFFIX}")

    @property
    def is_local(self) -> bool:
        return True


@dataclass(frozen=True)
class TcpAddress:
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def target(self) -> str:
        return str(self)

    @property
    def is_local(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"


Address = UnixAddress | TcpAddress


def parse_address(text: str) -> Address:
    """Reads "unix:PATH", an absolute path, or "HOST:PORT"."""
    text = text.strip()
    if match := re.fullmatch(r"unix:(?://(?=/))?(.+)|(/.+)", text):
        path = Path(match[1] or match[2]).expanduser().absolute()
        if len(bytes(path)) > _MAX_SOCKET_PATH_BYTES:
            raise InvalidArgument(
                f"the socket path {path} is over {_MAX_SOCKET_PATH_BYTES} bytes", "BAD_ADDRESS"
            )
        return UnixAddress(path)
    if (match := _HOST_AND_PORT.fullmatch(text)) and int(match[2]) < 1 << 16:
        return TcpAddress(match[1].lower(), int(match[2]))
    raise InvalidArgument(
        f"{text!r} is not an address; write unix:PATH or HOST:PORT", "BAD_ADDRESS"
    )


def default_address() -> Address:
    """Returns this user's own socket, in a directory that nobody else can enter."""
    if os.name != "posix":
        raise InvalidArgument("pass the server's address, or set DEVICED_ADDRESS", "BAD_ADDRESS")
    directory = Path(tempfile.gettempdir(), f"deviced-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    # Anybody can make that directory first, and would then stand between client and server.
    found = directory.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionDenied(
            f"{directory} must be a directory of your own with mode 700; "
            "remove it, or choose another address",
            "UNSAFE_DIRECTORY",
        )
    return parse_address(str(directory / "server.sock"))
