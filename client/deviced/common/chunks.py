"""Wraps and unwraps the chunks of a transfer without protobuf, which would copy each one twice.

A message that holds nothing but one bytes field is a tag, a size, and those bytes.
"""

from typing import Generic, TypeVar

from deviced.v1.array_pb2 import DownloadResponse, UploadRequest

M = TypeVar("M", DownloadResponse, UploadRequest)

_LENGTH_DELIMITED = 2


class Chunks(Generic[M]):
    def __init__(self, kind: type[M]) -> None:
        self._tag: int = kind.DATA_FIELD_NUMBER << 3 | _LENGTH_DELIMITED

    def wrap(self, data: bytes | memoryview) -> bytes:
        return b"".join((self._head(len(data)), data))

    def unwrap(self, message: bytes) -> memoryview | None:
        """Returns None for a message that holds more than data, which protobuf must then parse."""
        for start in range(2, min(len(message), 5) + 1):
            expected = self._head(len(message) - start)
            if len(expected) == start and message.startswith(expected):
                return memoryview(message)[start:]
        return None

    def _head(self, size: int) -> bytes:
        head: list[int] = [self._tag]
        while size > 0x7F:
            head.append(size & 0x7F | 0x80)
            size >>= 7
        return bytes([*head, size])


UPLOAD = Chunks(UploadRequest)
DOWNLOAD = Chunks(DownloadResponse)
