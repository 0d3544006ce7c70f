"""The link's framing: two sizes, a message, and raw bytes that protobuf need not copy."""

import struct

from google.protobuf.message import Message

HEADER = struct.Struct("<II")


def frame(message: Message, payload_bytes: int = 0) -> bytes:
    """Returns all of a frame but its payload."""
    encoded = message.SerializeToString()
    return HEADER.pack(len(encoded), payload_bytes) + encoded
