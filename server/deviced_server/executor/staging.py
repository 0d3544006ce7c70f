"""Memory that the server shares with one executor: a few chunk-sized slots, and a note.

Chunks cross there, as a socket would copy each twice more in the kernel. The server says which
slot a call uses, and leaves it alone until the reply. The note outlasts a crash, and says what the
executor was doing.
"""

import mmap
import os

from deviced.common.limits import MAX_CHUNK_BYTES

SLOTS = 3
_NOTE_BYTES = 4096


def new_staging() -> int:
    memfd = os.memfd_create("deviced-staging")
    os.ftruncate(memfd, SLOTS * MAX_CHUNK_BYTES + _NOTE_BYTES)
    return memfd


class Staging:
    def __init__(self, memfd: int) -> None:
        memory = memoryview(mmap.mmap(memfd, 0))
        self.slots = [memory[slot * MAX_CHUNK_BYTES :][:MAX_CHUNK_BYTES] for slot in range(SLOTS)]
        self._note = memory[-_NOTE_BYTES:]

    def close(self) -> None:
        """Unmaps it now. Its link is in cycles, which could keep it for long."""
        self.slots.clear()
        self._note = memoryview(b"")

    @property
    def note(self) -> str:
        return bytes(self._note).partition(b"\0")[0].decode(errors="replace")

    @note.setter
    def note(self, text: str) -> None:
        encoded = text.encode()[: _NOTE_BYTES - 1] + b"\0"
        self._note[: len(encoded)] = encoded
