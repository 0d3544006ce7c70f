"""Binds addresses without taking one from another server, which gRPC would do unasked."""

import contextlib
import fcntl
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

import grpc

from deviced.common.address import TcpAddress, UnixAddress
from deviced.common.errors import Unavailable


def bind_unix(server: grpc.aio.Server, address: UnixAddress) -> None:
    with _claimed(address):
        server.add_insecure_port(address.target)


def bind_lane(address: UnixAddress) -> socket.socket:
    with _claimed(UnixAddress(address.lane_path)):
        address.lane_path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        listener.bind(str(address.lane_path))
        listener.listen(socket.SOMAXCONN)
    return listener


def open_to_group(address: UnixAddress, group: str) -> None:
    with _explained(address):
        for path in (address.lane_path, address.path):
            shutil.chown(path, group=group)
            path.chmod(0o660)


def bind_tcp(
    server: grpc.aio.Server, address: TcpAddress, tls: grpc.ServerCredentials | None
) -> TcpAddress:
    """Returns the address with the port that was really bound."""
    with _explained(address):
        # gRPC is content if one of a name's addresses is free, and does not say why none is.
        host = address.host.strip("[]")
        for family, *_, where in socket.getaddrinfo(host, address.port, type=socket.SOCK_STREAM):
            socket.create_server(where, family=family).close()
        if tls is None:
            return TcpAddress(address.host, server.add_insecure_port(address.target))
        return TcpAddress(address.host, server.add_secure_port(address.target, tls))


@contextlib.contextmanager
def _claimed(address: UnixAddress) -> Iterator[None]:
    """A socket made in this block is its owner's alone, and replaces only a stale one."""
    with _explained(address), _locked(address.path.parent):
        if os.path.lexists(address.path):
            if not address.path.is_socket():
                raise OSError("a file that is not a socket is there")
            with (
                socket.socket(socket.AF_UNIX) as probe,
                contextlib.suppress(ConnectionRefusedError),
            ):
                probe.settimeout(1)
                probe.connect(str(address.path))
                raise OSError("another server is listening there; give this one --listen unix:PATH")
        previous = os.umask(0o177)
        try:
            yield
        finally:
            os.umask(previous)


@contextlib.contextmanager
def _explained(address: UnixAddress | TcpAddress) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as cause:
        raise Unavailable(f"cannot listen on {address}: {cause}", "CANNOT_LISTEN") from None


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Two servers that start together must not both find the socket stale."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
