"""Counts a device's memory against its limit, and reuses large blocks to save page faults."""

import io
import math
import time
from collections import deque
from typing import NamedTuple, Protocol

from deviced.common.errors import ResourceExhausted
from deviced.common.shared_memory import lend, round_up
from deviced_server.backends.driver import Driver
from deviced_server.backends.memory import Buffer, Data

# Below this size, the C library's allocator reuses memory well enough. A card's does not.
MIN_POOLED_BYTES = 128 << 10
_SMALLEST_BLOCK = 512
_SIZES_PER_DOUBLING = 16


class Payer(Protocol):
    in_use: int


class Allocation:
    """A claim on memory, which ends with the last reference to it."""

    # The pool sets these three. Every op makes one, and an __init__ would double the cost.
    nbytes: int
    payer: Payer
    released: "deque[_Released]"

    block: Data | None = None
    client_can_write = False
    sealed: io.FileIO | None = None  # The memfd that holds it, once it has been shared.

    def memory(self) -> Data:
        """Returns the block in a form that keeps this claim, and so the block, from ending."""
        assert self.block is not None
        if isinstance(self.block, Buffer):
            return Buffer(self.block.handle, self.block.nbytes, self.block.mover, self)
        return lend(self.block, lambda _: None, self)

    def __del__(self) -> None:
        # This can run on any thread, between any two lines, so it only leaves a note.
        self.released.append((self.payer, self.nbytes, self.block))


_Released = tuple[Payer, int, Data | None]


class _Idle(NamedTuple):
    since: float
    block: Data


class MemoryPool:
    """Not thread-safe: the scheduler's lock guards it."""

    def __init__(self, device: str, limit: int, driver: Driver) -> None:
        self.is_host = driver.is_host
        self.limit = limit
        self.in_use = 0
        self.peak = 0
        self.pooled = 0
        self._device = device
        self._allocate = driver.allocate
        self._rounding = 0  # What blocks in use have beyond the bytes asked for.
        self._idle: dict[int, deque[_Idle]] = {}
        self._released: deque[_Released] = deque()

    def claim(self, payer: Payer, nbytes: int, overdraw: bool = False) -> Allocation:
        if self.in_use + self._rounding + self.pooled + nbytes > self.limit and not overdraw:
            self._make_room(nbytes, nbytes)
        self.in_use += nbytes
        payer.in_use += nbytes
        if self.in_use > self.peak:
            self.peak = self.in_use
        allocation = Allocation()
        allocation.payer, allocation.nbytes, allocation.released = payer, nbytes, self._released
        return allocation

    def take(self, payer: Payer, nbytes: int) -> Allocation:
        self.collect()
        size = round_up(max(nbytes, _SMALLEST_BLOCK), _SIZES_PER_DOUBLING)
        if size in self._idle:
            block = self._pop_idle(size, newest=True)
        else:
            block = self._new_block(self._make_room(nbytes, size))
        allocation = self.claim(payer, nbytes)
        allocation.block = block
        self._rounding += len(block) - nbytes
        return allocation

    def collect(self) -> None:
        """Takes back the allocations that have ended."""
        while self._released:
            payer, nbytes, block = self._released.popleft()
            payer.in_use -= nbytes
            self.in_use -= nbytes
            if block is not None:
                self._rounding -= len(block) - nbytes
                self.pooled += len(block)
                self._idle.setdefault(len(block), deque()).append(_Idle(time.monotonic(), block))

    def trim(self, idle_since: float) -> list[Data]:
        """Returns the blocks that nothing has used since then, for the caller to drop."""
        blocks = []
        for size in list(self._idle):
            while size in self._idle and self._idle[size][0].since <= idle_since:
                blocks.append(self._pop_idle(size, newest=False))
        return blocks

    def _new_block(self, nbytes: int) -> Data:
        try:
            return self._allocate(nbytes)
        except MemoryError:  # Other programs use the device too.
            self.trim(math.inf)
            return self._allocate(nbytes)

    def _make_room(self, needed: int, wanted: int) -> int:
        """Gives back idle blocks until `wanted` bytes fit, or `needed`; returns which did."""
        self.collect()
        free = self.limit - self.in_use - self._rounding
        if needed > free:
            raise ResourceExhausted(
                f"cannot allocate {needed:,} bytes on {self._device}: {free:,} of {self.limit:,} "
                "are free; free some arrays or clear a container",
                "OUT_OF_MEMORY",
                requested_bytes=needed,
                free_bytes=free,
            )
        size = wanted if wanted <= free else needed
        while size > free - self.pooled:
            self._pop_idle(min(self._idle, key=lambda s: self._idle[s][0].since), newest=False)
        return size

    def _pop_idle(self, size: int, *, newest: bool) -> Data:
        blocks = self._idle[size]
        _, block = blocks.pop() if newest else blocks.popleft()
        if not blocks:
            del self._idle[size]
        self.pooled -= size
        return block
