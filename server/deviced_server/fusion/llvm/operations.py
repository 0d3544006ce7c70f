"""The scalar ops in LLVM IR, with NumPy's result wherever LLVM's would be undefined."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deviced_server.fusion import scalar_ops
from deviced_server.fusion.llvm import functions
from deviced_server.fusion.llvm.code import BOOL, Lanes


def apply(name: str, *operands: Lanes) -> Lanes:
    if name in scalar_ops.FUNCTIONS:
        return functions.apply(name, *operands)
    return _OPERATIONS[name](*operands)


def convert(x: Lanes, dtype: np.dtype[Any], saturates: bool) -> Lanes:
    """`saturates` says what this CPU, and so NumPy, makes of a float outside the integers."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return x.differs(0)
    grows = x.dtype == BOOL or x.dtype.itemsize < dtype.itemsize
    if dtype.kind == "f" and x.dtype.kind == "f":
        return x.cast("fpext" if grows else "fptrunc", dtype)
    if dtype.kind == "f":
        return x.cast("sitofp" if x.dtype.kind == "i" else "uitofp", dtype)
    if x.dtype.kind == "f":
        return convert(_truncate(x, np.promote_types(dtype, "i4"), saturates), dtype, saturates)
    if grows:
        return x.cast("sext" if x.dtype.kind == "i" else "zext", dtype)
    return x.view(dtype) if x.dtype.itemsize == dtype.itemsize else x.cast("trunc", dtype)


def _truncate(x: Lanes, dtype: np.dtype[Any], saturates: bool) -> Lanes:
    lowest = x.code.constant(np.iinfo(dtype).min, dtype, x.width)
    if saturates:
        return x.code.call(f"llvm.fptosi.sat.{lowest.mangled}.{x.mangled}", dtype, x.width, [x])
    return (abs(x) < -float(np.iinfo(dtype).min)).select(x.cast("fptosi", dtype), lowest)


def _extreme(wins: Callable[[Lanes, Lanes], Lanes], a: Lanes, b: Lanes) -> Lanes:
    """A NaN wins, and between equals the second does."""
    chosen = wins(a, b).select(a, b)
    if a.dtype.kind != "f":
        return chosen
    bits = chosen.bits  # All ones is a NaN, and an `or` is cheaper than a second select.
    return (bits | a.differs(a).cast("sext", bits.dtype)).view(a.dtype)


def _floor_divide(a: Lanes, b: Lanes) -> Lanes:
    is_zero = b.equals(0)
    if a.dtype.kind == "u":
        return is_zero.select(0, a // is_zero.select(1, b))
    is_minus_one = b.equals(-1)  # Dividing the lowest integer by it would trap.
    divisor = (is_zero | is_minus_one).select(1, b)
    quotient = a / divisor
    rounded_up = (quotient * divisor).differs(a) & ((a ^ divisor) < 0)
    quotient = rounded_up.select(quotient - 1, quotient)
    return is_zero.select(0, is_minus_one.select(-a, quotient))


def _shift(shift: Callable[[Lanes, Lanes], Lanes], a: Lanes, b: Lanes) -> Lanes:
    """A count that is negative or too large shifts everything out."""
    bits = 8 * a.dtype.itemsize
    fits = b.view(np.dtype(f"u{a.dtype.itemsize}")) < bits
    if shift is operator.rshift and a.dtype.kind == "i":
        return a.shift_signed(fits.select(b, bits - 1))
    return fits.select(shift(a, b), 0)


_OPERATIONS: dict[str, Callable[..., Lanes]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": operator.abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Lanes.equals,
    "not_equal": Lanes.differs,
    "where": Lanes.select,
    "maximum": partial(_extreme, operator.gt),
    "minimum": partial(_extreme, operator.lt),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": partial(_shift, operator.lshift),
    "bitwise_right_shift": partial(_shift, operator.rshift),
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: b.equals(0).select(0, a - _floor_divide(a, b) * b),
    "signbit": lambda x: x.bits < 0,
    "copysign": lambda a, b: a.intrinsic("copysign", b),
    "round": lambda x: x.intrinsic("rint"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
}
