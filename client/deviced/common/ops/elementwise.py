"""Ops that work element by element, with broadcasting."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deviced.common.ops.attributes import dtype_name, integer
from deviced.common.ops.table import Operand, Placement, Plan, Planner, op, sample
from deviced.common.spec import Spec

_UNARY = """
    abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor imag
    isfinite isinf isnan log log1p log2 log10 logical_not negative positive real reciprocal sign
    signbit sin sinh sqrt square tan tanh trunc
"""
_BINARY = """
    add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign
    divide equal floor_divide greater greater_equal hypot less less_equal logaddexp logical_and
    logical_or logical_xor maximum minimum multiply nextafter not_equal pow remainder subtract
"""
# No float64 has a digit beyond this, and NumPy loops once for each.
_MAX_DECIMALS = 400


def _broadcast(function: Callable[..., Any], *operands: Operand, **attributes: Any) -> Plan:
    shape = np.broadcast_shapes(*(each.shape for each in operands if isinstance(each, Spec)))
    with np.errstate(all="ignore"):
        dtype = np.asarray(function(*map(sample, operands))).dtype
    placement = Placement.OUT if isinstance(function, np.ufunc) else Placement.FRESH
    return Plan((Spec(shape, dtype),), function, placement, attributes)


def _unary(function: Callable[..., Any]) -> Planner:
    return lambda x, /: _broadcast(function, x)


def _binary(function: Callable[..., Any]) -> Planner:
    return lambda x1, x2, /: _broadcast(function, x1, x2)


for _names, _planner in ((_UNARY, _unary), (_BINARY, _binary)):
    for _name in _names.split():
        op(_name, takes_scalars=True)(_planner(getattr(np, _name)))


@op("where", takes_scalars=True)
def _where(condition: Operand, x1: Operand, x2: Operand, /) -> Plan:
    return _broadcast(np.where, condition, x1, x2)


@op("clip", takes_scalars=True, keyword_operands=("min", "max"))
def _clip(x: Operand, lowest: Operand, highest: Operand, /) -> Plan:
    return _broadcast(np.clip, x, lowest, highest)


@op("round")
def _round(x: Spec, /, *, decimals: int = 0) -> Plan:
    if abs(decimals := integer("decimals", decimals)) > _MAX_DECIMALS:
        raise ValueError(f"decimals is not within ±{_MAX_DECIMALS}")
    return _broadcast(lambda array: np.round(array, decimals), x, decimals=decimals)


def assign(source: Any, out: NDArray[Any]) -> None:
    """Copies with broadcasting, and converts as `astype` does."""
    np.copyto(out, source, casting="unsafe")


@op("astype", does_no_arithmetic=True)
def _astype(x: Spec, /, *, dtype: Any) -> Plan:
    result = Spec(x.shape, dtype)
    return Plan((result,), assign, Placement.OUT, {"dtype": dtype_name(result.dtype)})
