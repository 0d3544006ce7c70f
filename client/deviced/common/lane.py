"""The framing of the same-host lane, which lane.proto describes."""

import struct

SIZE = struct.Struct("<I")
PATH_SUFFIX = ".lane"


def frame(encoded: bytes) -> bytes:
    return SIZE.pack(len(encoded)) + encoded
