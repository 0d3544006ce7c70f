"""Copies through pinned memory, which alone the card can reach while it computes."""

import cupy
import numpy as np
from cupy.cuda import runtime

from deviced.common.shared_memory import Bytes

_PIECE_BYTES = 4 << 20


class Staging:
    """One thread's stream and two slots. The card copies one while the thread copies the other."""

    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)
        pinned = (cupy.cuda.alloc_pinned_memory(_PIECE_BYTES) for _ in range(2))
        self._slots = [np.frombuffer(each, np.uint8, _PIECE_BYTES) for each in pinned]
        self._events = [cupy.cuda.Event(disable_timing=True) for _ in self._slots]

    def write(self, address: int, source: Bytes) -> None:
        for turn, start in enumerate(range(0, len(source), _PIECE_BYTES)):
            piece, slot = source[start : start + _PIECE_BYTES], self._slots[turn % 2]
            self._events[turn % 2].synchronize()
            slot[: len(piece)] = piece
            self._start(
                turn, address + start, slot.ctypes.data, len(piece), runtime.memcpyHostToDevice
            )
        self._stream.synchronize()

    def read(self, address: int, into: Bytes) -> None:
        pieces = [into[start : start + _PIECE_BYTES] for start in range(0, len(into), _PIECE_BYTES)]
        for turn in range(len(pieces) + 1):
            if turn < len(pieces):
                target, source = self._slots[turn % 2].ctypes.data, address + turn * _PIECE_BYTES
                self._start(turn, target, source, len(pieces[turn]), runtime.memcpyDeviceToHost)
            if (earlier := turn - 1) >= 0:
                self._events[earlier % 2].synchronize()
                pieces[earlier][:] = self._slots[earlier % 2][: len(pieces[earlier])]

    def _start(self, turn: int, target: int, source: int, nbytes: int, kind: int) -> None:
        runtime.memcpyAsync(target, source, nbytes, kind, self._stream.ptr)
        self._events[turn % 2].record(self._stream)
