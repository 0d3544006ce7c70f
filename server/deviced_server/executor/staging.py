"""A few chunk-sized slots of memory that the server shares with one executor.

Chunks cross there, as a socket would copy each twice more in the kernel. The server says which
slot a call uses, and leaves it alone until the reply.
"""

import mmap
import os

from deviced.common.limits import MAX_CHUNK_BYTES

SLOTS = 3


def new_staging() -> int:
    memfd = os.memfd_create("deviced-staging")
    os.ftruncate(memfd, SLOTS * MAX_CHUNK_BYTES)
    return memfd


def map_slots(memfd: int) -> list[memoryview]:
    memory = memoryview(mmap.mmap(memfd, SLOTS * MAX_CHUNK_BYTES))
    return [memory[slot * MAX_CHUNK_BYTES :][:MAX_CHUNK_BYTES] for slot in range(SLOTS)]
