"""The executor's end of the link."""

import io
import socket
import threading
from collections import deque
from typing import NamedTuple

from deviced_server.executor.frames import HEADER, PLAIN, frame
from deviced_server.executor.link_pb2 import Reply


class Caller(NamedTuple):
    call_id: int
    client: int


class Port:
    """One thread reads; any thread may reply. Raises EOFError once the server has gone."""

    def __init__(self, calls: int, replies: int, memfds: int) -> None:
        self._reader = io.BufferedReader(io.FileIO(calls), 1 << 16)
        self._socket = socket.socket(fileno=replies)
        self._memfds = socket.socket(fileno=memfds)
        self._unsent: deque[bytes | io.FileIO] = deque()
        self._sending = threading.Lock()

    def read_frame(self) -> tuple[int, int, int, bytes, int]:
        """Returns the kind, call id, client, message, and the size of the payload still to read."""
        message_bytes, payload_bytes, kind, call_id, client = HEADER.unpack(self.read(HEADER.size))
        return kind, call_id, client, self.read(message_bytes), payload_bytes

    def read(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def read_into(self, view: memoryview) -> None:
        if self._reader.readinto(view) < len(view):
            raise EOFError

    def post(self, reply: Reply, call_id: int = 0, client: int = 0) -> None:
        """Queues a reply for the next `flush`. It never blocks, so a caller may hold a lock."""
        self._unsent.append(frame(reply.SerializeToString(), 0, PLAIN, call_id, client))

    def post_payload(self, payload: bytes, call_id: int) -> None:
        self._unsent.append(frame(b"", len(payload), PLAIN, call_id, 0) + payload)

    def post_memfd(self, memfd: io.FileIO, call_id: int) -> None:
        reply = frame(Reply(has_memfd=True).SerializeToString(), 0, PLAIN, call_id, 0)
        self._unsent.extend((memfd, reply))

    def flush(self) -> None:
        while self._unsent:
            with self._sending:
                item = self._unsent.popleft() if self._unsent else b""
                if isinstance(item, bytes):
                    self._socket.sendall(item)
                else:
                    socket.send_fds(self._memfds, [b"."], [item.fileno()])

    def send_payload(self, payload: memoryview, call_id: int) -> None:
        """Sends at once, straight from an array's memory."""
        with self._sending:
            self._socket.sendall(frame(b"", len(payload), PLAIN, call_id, 0))
            self._socket.sendall(payload)
