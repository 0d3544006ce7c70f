"""The executor's end of the link."""

import io
import socket
import threading
from collections import deque

from deviced_server.executor import link_pb2
from deviced_server.executor.frames import HEADER, frame


class Port:
    """One thread reads; any thread may reply. Raises EOFError once the server has gone."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader = io.BufferedReader(io.FileIO(descriptor, closefd=False), 1 << 16)
        self._unsent: deque[bytes] = deque()
        self._sending = threading.Lock()

    def read_call(self) -> tuple[link_pb2.Call, int]:
        """Returns the next call and the size of its payload, which the caller must then read."""
        message_bytes, payload_bytes = HEADER.unpack(self._read(HEADER.size))
        return link_pb2.Call.FromString(self._read(message_bytes)), payload_bytes

    def read_payload(self, into: memoryview) -> None:
        if self._reader.readinto(into) < len(into):
            raise EOFError

    def _read(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def post(self, reply: link_pb2.Reply) -> None:
        """Queues a reply for the next `flush`. It never blocks, so a caller may hold a lock."""
        self._unsent.append(frame(reply))

    def flush(self) -> None:
        if self._unsent:
            with self._sending:
                frames = [self._unsent.popleft() for _ in range(len(self._unsent))]
                self._socket.sendall(b"".join(frames))

    def send_payload(self, reply: link_pb2.Reply, payload: memoryview) -> None:
        with self._sending:
            self._socket.sendall(frame(reply, len(payload)))
            self._socket.sendall(payload)
