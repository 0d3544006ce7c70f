"""Moves vectors of any length and stride to and from memory, and touches no byte beyond them."""

from typing import Any

import numpy as np

from deviced_server.fusion.llvm.code import BOOL, BYTE, NON_TEMPORAL, Code, Lanes
from deviced_server.fusion.llvm.layout import LINE_BYTES, MAX_SHUFFLED_STRIDE

_BLOCK = 4  # Every vector unit transposes this square quickly.


def padded(count: int) -> int:
    """Returns the width in which to compute. LLVM makes poor code of any but powers of two."""
    return 1 << (count - 1).bit_length()


def load(code: Code, address: str, dtype: np.dtype[Any], stride: int, count: int) -> Lanes:
    """With a stride of 0, the result is a scalar."""
    if dtype == BOOL:
        return load(code, address, BYTE, stride, count).differs(0)
    if stride == 0 or count == 1:
        return code.load(address, dtype)
    padding = padded(count) - count
    if abs(stride) > MAX_SHUFFLED_STRIDE:
        scalars = [code.load(code.address(address, dtype, n * stride), dtype) for n in range(count)]
        return code.gather(scalars + scalars[:1] * padding)
    lowest, span = min(stride, 0) * (count - 1), abs(stride) * (count - 1) + 1
    spanned = code.load(code.address(address, dtype, lowest) if lowest else address, dtype, span)
    if stride == 1 and not padding:
        return spanned
    return spanned.shuffle([n * stride - lowest for n in range(count)] + [span] * padding)


def store(address: str, value: Lanes, stride: int, count: int, streams: bool) -> None:
    code, count = value.code, count if stride else 1
    value = (value.cast("zext", BYTE) if value.dtype == BOOL else value).widen(padded(count))
    if stride != 1:
        for n in range(count):
            code.store(code.address(address, value.dtype, n * stride), value.lane(n))
    elif streams:
        code.store(address, value, f"align {LINE_BYTES}, !nontemporal {NON_TEMPORAL}")
    else:
        code.store(address, value if value.width == count else value.shuffle(range(count)))


def prefetch(code: Code, address: str, nbytes: int) -> None:
    code.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
    for offset in range(0, nbytes, LINE_BYTES):
        line = code.address(address, BYTE, offset)
        code.do(f"call void @llvm.prefetch.p0(ptr {line}, i32 0, i32 3, i32 1)")


def transposed(
    code: Code, source: str, dtype: np.dtype[Any], stride: int, height: int, length: int
) -> str:
    """Returns a buffer of `height` rows of `length`, from `length` rows that are `stride` apart."""
    dtype = BYTE if dtype == BOOL else dtype
    buffer = code.buffer(dtype, height * length)

    def block(column: Lanes, row: Lanes) -> None:
        first = code.address(source, dtype, (column * stride + row) * _BLOCK)
        lines = [
            code.load(code.address(first, dtype, n * stride), dtype, _BLOCK) for n in range(_BLOCK)
        ]
        for _ in range(2):  # Each round interleaves the first half of the lines with the second.
            pairs = zip(lines[:2], lines[2:], strict=True)
            lines = [a.shuffle([n, n + 4, n + 1, n + 5], b) for a, b in pairs for n in (0, 2)]
        corner = code.address(buffer, dtype, (row * length + column) * _BLOCK)
        for n, line in enumerate(lines):
            code.store(code.address(corner, dtype, n * length), line)

    code.loop(0, length // _BLOCK, lambda x: code.loop(0, height // _BLOCK, lambda y: block(x, y)))
    return buffer
