"""What an emitter must be able to do to one element, and about how many instructions it takes.

The names and results are NumPy's. All operands have one type, which is the result's too, except
for comparisons, `signbit`, `convert` and the condition of `where`.
"""

from typing import Any

import numpy as np

COMPARISONS = {"less": 1, "less_equal": 1, "equal": 1, "not_equal": 1}
ON_ANY_TYPE = {"convert": 1, "where": 1, "maximum": 3, "minimum": 3, **COMPARISONS}
ON_NUMBERS = {"add": 1, "subtract": 1, "multiply": 1, "negative": 1, "abs": 1}
ON_BITS = {"bitwise_and": 1, "bitwise_or": 1, "bitwise_xor": 1, "bitwise_invert": 1}
ON_INTEGERS = {
    "bitwise_left_shift": 3,
    "bitwise_right_shift": 3,
    "floor_divide": 60,
    "remainder": 60,
}
ON_FLOATS = {
    "divide": 6,
    "sqrt": 10,
    "copysign": 3,
    "signbit": 1,
    **dict.fromkeys(["floor", "ceil", "trunc", "round"], 1),
}
# Emitters give these within 4 ULP.
FUNCTIONS = {
    "exp": 20,
    "expm1": 26,
    "tanh": 28,
    "log": 32,
    "log2": 32,
    "log1p": 44,
    "sin": 26,
    "cos": 26,
    "asin": 34,
    "acos": 36,
    "atan": 36,
    "atan2": 50,
    **dict.fromkeys(["tan", "sinh", "cosh", "asinh", "acosh", "atanh", "log10"], 500),
    "pow": 400,
    **dict.fromkeys(["hypot", "fmod", "nextafter"], 300),
}
# What adding and multiplying come to on booleans.
OF_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}

_COSTS = ON_ANY_TYPE | ON_NUMBERS | ON_BITS | ON_INTEGERS | ON_FLOATS | FUNCTIONS
_LONGEST_CODE = 50  # Anything that takes longer is a call.
_DOUBLE_PRECISION_COST = 1.4  # Its polynomials are longer.

_BY_KIND = {
    "b": {*ON_ANY_TYPE, *ON_BITS},
    **dict.fromkeys("iu", frozenset({*ON_ANY_TYPE, *ON_NUMBERS, *ON_BITS, *ON_INTEGERS})),
    "f": {*ON_ANY_TYPE, *ON_NUMBERS, *ON_FLOATS, *FUNCTIONS},
}


def exists(name: str, dtype: np.dtype[Any], *, on_accelerator: bool) -> bool:
    """An accelerator has no NumPy to fall back on, so its emitter does a little more.

    That includes the 16-bit floats, which are stored and converted, and computed with as float32.
    """
    if is_half(dtype):
        return on_accelerator and name in ("convert", "nextafter")
    if name == "pow" and dtype.kind in "iu":
        return on_accelerator
    return name in _BY_KIND.get(dtype.kind, ())


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def cost(name: str, dtype: np.dtype[Any]) -> float:
    is_double = name in FUNCTIONS and dtype.itemsize == 8
    return _COSTS[name] * (_DOUBLE_PRECISION_COST if is_double else 1)


def code_size(name: str) -> int:
    return min(_COSTS[name], _LONGEST_CODE)


def neutral(name: str, dtype: np.dtype[Any]) -> bool | int | float:
    """Returns the value with which a reduction by this op starts."""
    if name in ("add", "multiply"):
        return int(name == "multiply")
    if dtype.kind == "b":
        return name == "minimum"
    if dtype.kind == "f":
        return np.inf if name == "minimum" else -np.inf
    return int(np.iinfo(dtype).max if name == "minimum" else np.iinfo(dtype).min)
