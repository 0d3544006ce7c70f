"""The executor's end of the link."""

import io
import socket
import threading
from collections import deque
from typing import NamedTuple

from deviced_server.executor.frames import HEADER, PLAIN, frame
from deviced_server.executor.link_pb2 import Reply
from deviced_server.executor.staging import Staging


class Caller(NamedTuple):
    call_id: int
    client: int


class Port:
    """One thread reads; any thread may reply. Raises EOFError once the server has gone."""

    def __init__(self, staging: int, calls: int, replies: int, memfds: int) -> None:
        self.staging = Staging(staging)
        self._reader = io.BufferedReader(io.FileIO(calls), 1 << 16)
        self._socket = socket.socket(fileno=replies)
        self._memfds = socket.socket(fileno=memfds)
        self._unsent: deque[bytes | io.FileIO] = deque()
        self._sending = threading.Lock()

    def read_frame(self) -> tuple[int, int, int, bytes, bytes]:
        """Returns the kind, call id, client, message and payload."""
        message_bytes, payload_bytes, kind, call_id, client = HEADER.unpack(self._read(HEADER.size))
        return kind, call_id, client, self._read(message_bytes), self._read(payload_bytes)

    def _read(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def post(self, reply: Reply, call_id: int = 0, client: int = 0) -> None:
        """Queues a reply for the next `flush`. It never blocks, so a caller may hold a lock."""
        self._unsent.append(frame(reply.SerializeToString(), b"", PLAIN, call_id, client))

    def post_payload(self, payload: bytes, call_id: int) -> None:
        self._unsent.append(frame(b"", payload, PLAIN, call_id, 0))

    def post_memfd(self, memfd: io.FileIO, call_id: int) -> None:
        reply = frame(Reply(has_memfd=True).SerializeToString(), b"", PLAIN, call_id, 0)
        self._unsent.extend((memfd, reply))

    def flush(self) -> None:
        while self._unsent:
            with self._sending:
                item = self._unsent.popleft() if self._unsent else b""
                if isinstance(item, bytes):
                    self._socket.sendall(item)
                else:
                    socket.send_fds(self._memfds, [b"."], [item.fileno()])
