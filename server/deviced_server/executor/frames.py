"""The link's framing: a header, a protobuf message, and raw bytes that nobody need parse.

Batches and their answers are most of the traffic, so they travel without an envelope.
"""

import struct

# The sizes of the message and of the payload, the kind, the id that pairs a reply with its call
# (0 for none), and the client id of the lease concerned.
HEADER = struct.Struct("<IIBQQ")

# The message is a Call, or from the executor a Reply.
PLAIN = 0
# The message is a Batch, and the payload holds the pins of its primitives as 64-bit integers.
# The reply is a Reply with the first rejection, or else with the query's answer.
CONFIRMED_BATCH = 1
# The same for an attached client. Rejections come as news, and a good answer as an AttachResponse
# in the reply's payload.
ATTACHED_BATCH = 2


def frame(message: bytes, payload: bytes, kind: int, call_id: int, client: int) -> bytes:
    header = HEADER.pack(len(message), len(payload), kind, call_id, client)
    return b"".join((header, message, payload))
