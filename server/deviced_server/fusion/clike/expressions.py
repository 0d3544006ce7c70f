"""The scalar ops as C expressions, with NumPy's result wherever C's would be undefined.

Operands are names, so an expression may use one twice.
"""

from typing import Any

import numpy as np

from deviced_server.fusion import scalar_ops

DType = np.dtype[Any]

# What a kernel puts in the first word of `fault`. The second holds the offending number.
BAD_INDEX, NEGATIVE_POWER = 1, 2

_SINGLE = np.dtype(np.float32)
_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}
_RENAMED = {"abs": "fabs", "round": "rint"}


def type_of(dtype: DType) -> str:
    """Booleans and 16-bit floats are held as their bits."""
    kind = "u" if dtype.kind == "b" or scalar_ops.is_half(dtype) else dtype.kind
    return f"{kind}{8 * dtype.itemsize}"


def literal(number: Any, dtype: DType) -> str:
    bits = int(np.asarray(number, dtype).view(f"u{dtype.itemsize}"))
    text = f"{bits:#x}{'ul' if dtype.itemsize == 8 else 'u'}"
    if dtype.kind == "f" and dtype.itemsize > 2:
        return f"{'FLOAT' if dtype.itemsize == 4 else 'DOUBLE'}_OF({text})"
    return f"({type_of(dtype)}){text}"


def loaded(element: str, dtype: DType) -> str:
    return f"({element} != 0)" if dtype.kind == "b" else element


def convert(x: str, source: DType, target: DType) -> str:
    if source == target:
        return x
    if scalar_ops.is_half(source):
        return convert(f"from_{_half_name(source)}({x})", _SINGLE, target)
    if target == np.float16:
        return f"half_of_f64({x})" if source == np.float64 else f"half_of_f32((f32){x})"
    if scalar_ops.is_half(target):
        return f"bfloat_of((f32){x})"
    if target.kind == "b":
        return f"({x} != 0)"
    if source.kind == "f" and target.kind != "f":
        # As on x86-64, a float outside the integers gives the lowest one.
        wide: DType = np.dtype(np.int32 if np.can_cast(target, np.int32) else np.int64)
        lowest = np.iinfo(wide).min
        fits = f"fabs({x}) < {literal(-float(lowest), source)}"
        whole = f"({fits} ? ({type_of(wide)}){x} : {literal(lowest, wide)})"
        if target == np.uint64:
            return f"({x} >= 1 && {x} < {literal(2.0**64, source)} ? (u64){x} : (u64){whole})"
        return f"({type_of(target)}){whole}"
    return f"({type_of(target)}){x}"


def apply(name: str, dtype: DType, *operands: str) -> str:
    """`dtype` is that of the last operand."""
    a, b = operands[0], operands[-1]
    if name == "where":
        return "{} ? {} : {}".format(*operands)
    if name in ("maximum", "minimum"):  # A NaN wins, and between equals the second does.
        is_nan = f" || {a} != {a}" if dtype.kind == "f" else ""
        return f"{a} {'>' if name == 'maximum' else '<'} {b}{is_nan} ? {a} : {b}"
    if dtype.kind in "iu" and name not in scalar_ops.COMPARISONS:
        return _on_integers(name, dtype, a, b)
    if name in _OPERATORS:
        return f"{a} {_OPERATORS[name]} {b}"
    match name:
        case "negative":
            return f"-{a}"
        case "bitwise_invert":
            return f"!{a}"
        case "log1p":  # Some drivers lose a tiny number's sign here, and miss 1 in the next.
            return f"copysign(log1p({a}), {a})"
        case "tanh":
            return f"fabs({a}) > 20 ? copysign({literal(1, dtype)}, {a}) : tanh({a})"
        case "signbit":
            return f"signbit({a}) != 0"
        case "nextafter" if scalar_ops.is_half(dtype):
            return f"next_half({a}, {b})"
    return f"{_RENAMED.get(name, name)}({', '.join(operands)})"


def _on_integers(name: str, dtype: DType, a: str, b: str) -> str:
    """Signed overflow is undefined, so the arithmetic is unsigned."""
    bits, is_signed = 8 * dtype.itemsize, dtype.kind == "i"
    x, y = (f"(u{max(bits, 32)}){each}" for each in (a, b))
    overshot = f"({a} % {b} != 0 && ({a} ^ {b}) < 0)"
    match name:
        case "negative":
            return f"0 - {x}"
        case "abs":
            return f"{a} < 0 ? 0 - {x} : {x}"
        case "bitwise_invert":
            return f"~{x}"
        case "bitwise_left_shift":
            return f"{y} < {bits} ? {x} << {y} : 0"
        case "bitwise_right_shift":
            return f"{y} < {bits} ? {a} >> {y} : {f'{a} >> {bits - 1}' if is_signed else 0}"
        case "floor_divide" if is_signed:  # Dividing the lowest integer by -1 would trap.
            return (
                f"{b} == 0 ? 0 : {b} == -1 ? ({type_of(dtype)})(0 - {x}) : {a} / {b} - {overshot}"
            )
        case "remainder" if is_signed:
            return f"{b} == 0 || {b} == -1 ? 0 : {a} % {b} + ({overshot} ? {b} : 0)"
        case "floor_divide" | "remainder":
            return f"{b} == 0 ? 0 : {a} {'%' if name == 'remainder' else '/'} {b}"
        case "pow" if is_signed:
            return f"{b} < 0 ? (u64)(fault[0] = {NEGATIVE_POWER}) : power({a}, {b})"
        case "pow":
            return f"power({a}, {b})"
    return f"{x} {_OPERATORS[name]} {y}"


def _half_name(dtype: DType) -> str:
    return "half" if dtype == np.float16 else "bfloat"
