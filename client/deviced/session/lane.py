"""The client's end of the same-host lane, which lane.proto describes."""

import contextlib
import errno
import io
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from deviced.common.errors import Error, ResourceExhausted, Unavailable
from deviced.common.lane import SIZE, frame
from deviced.session import deadline
from deviced.v1.lane_pb2 import LaneRequest, LaneResponse
from deviced.v1.queue_pb2 import AttachRequest, AttachResponse

_CONNECT_SECONDS = 5
_OUT_OF_FILES = "this process has too many open files"


class Lane:
    def __init__(self, path: Path) -> None:
        self._path = path

    def attach(self, lease_id: str) -> socket.socket | None:
        """Returns None where the socket is out of reach, as when only gRPC's is mounted."""
        try:
            connection = self._open(LaneRequest(attach=True), _CONNECT_SECONDS)
            connection.sendall(frame(AttachRequest(lease_id=lease_id).SerializeToString()))
        except OSError:
            return None
        connection.settimeout(None)
        return connection

    def ticket(self) -> str:
        """Returns a token for this Unix user, or none where the socket is out of reach."""
        try:
            with self._open(
                LaneRequest(ticket=True), deadline.left(_CONNECT_SECONDS)
            ) as connection:
                (size,) = SIZE.unpack(_read(connection, SIZE.size))
                return LaneResponse.FromString(_read(connection, size)).ticket
        except OSError:
            return ""

    def memfds(
        self, request: LaneRequest, timeout: float | None
    ) -> Iterator[tuple[LaneResponse, io.FileIO]]:
        """It blocks. The caller closes each memfd."""
        try:
            with self._open(request, timeout) as connection:
                while True:
                    header, descriptors, *_ = socket.recv_fds(connection, SIZE.size, 1)
                    for each in descriptors:
                        os.set_inheritable(each, False)
                    memfds = [io.FileIO(each) for each in descriptors]
                    (size,) = SIZE.unpack(header + _read(connection, SIZE.size - len(header)))
                    response = LaneResponse.FromString(_read(connection, size))
                    if response.is_last:
                        break
                    if not memfds:
                        raise ResourceExhausted(_OUT_OF_FILES)
                    yield response, memfds[0]
        except (TimeoutError, BlockingIOError):  # The second, with a timeout of 0.
            raise deadline.passed(timeout) from None
        except OSError as cause:
            if cause.errno == errno.EMFILE:
                raise ResourceExhausted(_OUT_OF_FILES) from None
            raise Unavailable(f"the lane at {self._path} failed: {cause}") from None
        if response.HasField("error"):
            raise Error.from_proto(response.error)

    def _open(self, request: LaneRequest, timeout: float | None) -> socket.socket:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout)
            connection.connect(str(self._path))
            connection.sendall(frame(request.SerializeToString()))
            on_failure.pop_all()
        return connection


def deliver(received: bytearray, receive: Callable[[AttachResponse], None]) -> None:
    """Passes on each whole message of an attached connection, and only then takes it out."""
    while len(received) >= SIZE.size:
        end = SIZE.size + SIZE.unpack_from(received)[0]
        if len(received) < end:
            return
        receive(AttachResponse.FromString(bytes(received[SIZE.size : end])))
        del received[:end]


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionResetError("the server closed it")
        data += part
    return data
