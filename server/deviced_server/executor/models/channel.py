"""One conversation between the executor and a models' process: pickles, and arrays' bytes."""

import pickle
import select
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from deviced.common.lane import SIZE, frame
from deviced.common.shared_memory import Bytes
from deviced.common.spec import Shape

_BUFFER_BYTES = 1 << 16


class Load(NamedTuple):
    """The reply is the model's inputs and outputs. It stays loaded until this channel closes."""

    model: int
    file: Path
    nbytes: int
    brought: list[str] | None  # The paths of its other files, if that is yet to be checked.
    device: bytes
    memory_limit: int


class Run(NamedTuple):
    """The inputs' bytes follow. The reply is the outputs' shapes, and their bytes follow that."""

    model: int
    shapes: list[Shape]


class Channel:
    """It raises EOFError or ConnectionError once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._reader = connection.makefile("rb", _BUFFER_BYTES)

    def send(self, message: object, arrays: Iterable[Bytes] = ()) -> None:
        with self._socket.makefile("wb", _BUFFER_BYTES) as writer:
            writer.write(frame(pickle.dumps(message)))
            writer.writelines(each.data for each in arrays)

    def receive(self) -> Any:
        self.fill(header := bytearray(SIZE.size))
        self.fill(pickled := bytearray(SIZE.unpack(header)[0]))
        return pickle.loads(pickled)

    def fill(self, into: Any) -> None:
        if (self._reader.readinto(into) or 0) < len(into):
            raise EOFError

    def hang_up(self) -> None:
        """Any thread may. The reply still comes."""
        self._socket.shutdown(socket.SHUT_WR)

    def wait_for(self, event: int, seconds: float | None = None) -> bool:
        (poll := select.poll()).register(self._socket, event)
        return bool(poll.poll(seconds and seconds * 1000))
