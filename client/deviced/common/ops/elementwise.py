"""Ops that work element by element, with broadcasting."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deviced.common.ops.attributes import dtype_name, integer
from deviced.common.ops.table import Operand, Placement, Plan, Planner, op, sample
from deviced.common.spec import Spec

# Each is NumPy's ufunc of that name.
_UFUNCS = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift
    bitwise_or bitwise_right_shift bitwise_xor ceil conj copysign cos cosh divide equal exp expm1
    floor floor_divide greater greater_equal hypot isfinite isinf isnan less less_equal log log1p
    log2 log10 logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply
    negative nextafter not_equal positive pow reciprocal remainder sign signbit sin sinh sqrt square
    subtract tan tanh trunc
"""
# No float64 has a digit beyond this, and NumPy loops once for each.
_MAX_DECIMALS = 400


def _broadcast(function: Callable[..., Any], *operands: Operand, **attributes: Any) -> Plan:
    shape = np.broadcast_shapes(*(each.shape for each in operands if isinstance(each, Spec)))
    try:
        with np.errstate(all="ignore"):
            dtype = np.asarray(function(*map(sample, operands))).dtype
    except AttributeError:  # For None, NumPy looks for a method of the function's name.
        raise TypeError("None is no number") from None
    placement = Placement.OUT if isinstance(function, np.ufunc) else Placement.FRESH
    return Plan((Spec(shape, dtype),), function, placement, attributes)


def _unary(function: Callable[..., Any]) -> Planner:
    return lambda x, /: _broadcast(function, x)


def _binary(function: Callable[..., Any]) -> Planner:
    return lambda x1, x2, /: _broadcast(function, x1, x2)


for _name in _UFUNCS.split():
    _ufunc = getattr(np, _name)
    op(_name, takes_scalars=True)({1: _unary, 2: _binary}[_ufunc.nin](_ufunc))

op("real", takes_scalars=True, is_view_in_numpy=True)(_unary(np.real))
op("imag", takes_scalars=True, is_view_in_numpy=True)(_unary(np.imag))


@op("where", takes_scalars=True, is_array_in_numpy=True)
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
