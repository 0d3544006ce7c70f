"""Maps memfds as NumPy arrays.

It calls the C library, because Python's mmap keeps a descriptor open for each mapping, and cannot
align one or replace it in place.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20

_PARALLEL_BYTES = 16 << 20
_PIECE_BYTES = 4 << 20
_MAX_THREADS = 4

_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_MAP_FAILED = ctypes.c_void_p(-1).value

Bytes = NDArray[np.uint8]


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span, number = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_int
    libc.mmap.argtypes = [*span, number, number, number, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = span
    libc.madvise.argtypes = [*span, number]
    return libc


class Mapping:
    """It ends with the last array that was made from it, and needs its descriptor no longer."""

    def __init__(self, descriptor: int, *, writable: bool) -> None:
        self.size = os.fstat(descriptor).st_size
        self._writable = writable
        # Huge pages need an aligned address, so this takes room to spare and maps inside it.
        spare = HUGE_PAGE if self.size >= HUGE_PAGE else 0
        start = _map(None, self.size + spare, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        weakref.finalize(self, _libc().munmap, start, self.size + spare).atexit = False
        self._address = -(-start // HUGE_PAGE) * HUGE_PAGE if spare else start
        # Before Linux 6.7, a memfd that is sealed against writing can only be mapped privately.
        self._place(descriptor, mmap.MAP_SHARED if writable else mmap.MAP_PRIVATE)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = self._address, not self._writable
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": data}

    def as_bytes(self) -> Bytes:
        return np.asarray(self)

    def use_huge_pages(self) -> None:
        """Makes the first write to fresh memory several times faster, on Linux 6.1 and later."""
        if whole := self.size // HUGE_PAGE * HUGE_PAGE:
            self.as_bytes()[:whole:HUGE_PAGE] = 0  # The kernel passes over a span with no page.
            _libc().madvise(self._address, whole, _MADV_COLLAPSE)

    def make_private(self, descriptor: int) -> None:
        """Keeps the contents and the address. Later writes stay in the writer's process."""
        self._place(descriptor, mmap.MAP_PRIVATE)

    def _place(self, descriptor: int, sharing: int) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if self._writable else 0)
        _map(self._address, self.size, protection, sharing | _MAP_FIXED, descriptor)


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    start: int = _libc().mmap(address, size, protection, flags, descriptor, 0)
    if start == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size:,} bytes: {os.strerror(code)}")
    return start


def bytes_of(array: NDArray[Any]) -> Bytes:
    """Returns the memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def lend(memory: Bytes, on_return: Callable[..., object], *arguments: object) -> Bytes:
    """Returns the same bytes, and calls back once they and all views of them have been dropped."""
    # Views keep alive the array nearest to the buffer, and the memoryview makes it this one.
    lent = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(lent, on_return, *arguments).atexit = False
    return lent


def copy(into: NDArray[Any], source: NDArray[Any]) -> None:
    """Like np.copyto for one shape, on several cores if it is large: one cannot saturate memory."""
    if source.nbytes < _PARALLEL_BYTES:
        np.copyto(into, source)
        return
    count = source.nbytes // _PIECE_BYTES
    axis = next(
        (i for i, size in enumerate(source.shape) if size >= count), np.argmax(source.shape)
    )
    count = min(count, source.shape[axis])
    pieces = deque(
        zip(*(np.array_split(each, count, axis) for each in (into, source)), strict=True)
    )

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                np.copyto(*pieces.popleft())
                os.sched_yield()  # With every core copying, others would wait out whole ticks.

    helpers = min(_MAX_THREADS, len(os.sched_getaffinity(0))) - 1
    with ThreadPoolExecutor(helpers or 1) as pool:
        helping: list[Future[None]] = []
        with contextlib.suppress(RuntimeError):  # There are none once the main thread has ended.
            helping += (pool.submit(work) for _ in range(helpers))
        work()
    for each in helping:
        each.result()


def round_up(nbytes: int, sizes_per_doubling: int) -> int:
    """Returns a size class, so that arrays of nearly one size can reuse each other's memory."""
    step = max(1, (1 << nbytes.bit_length()) // (2 * sizes_per_doubling))
    return -(-nbytes // step) * step
