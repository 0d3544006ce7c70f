"""NumPy's ufuncs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deviced.common.errors import InvalidArgument
from deviced.common.ops import OPS
from deviced.habits.base import OnDevice, as_array, as_operand, run, unsupported


def _converting(ufunc: np.ufunc, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Gives `call` its operand in the type in which the ufunc would work on it."""

    def convert_and_call(x: Any) -> Any:
        x = as_array(x)
        try:
            dtype, _ = ufunc.resolve_dtypes((x.dtype, None))
        except TypeError:
            raise InvalidArgument(f"{ufunc.__name__} does not take {x.dtype}", "BAD_OP") from None
        return call(x.astype(dtype, copy=False))

    return convert_and_call


def _passing_over_nan(choose: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, choose(a, b)))


def _vecdot(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if not a.ndim or a.shape[-1:] != b.shape[-1:]:
        raise InvalidArgument(f"vecdot: the last axes of {a.shape} and {b.shape} differ", "BAD_OP")
    products = (np.conj(a) if a.dtype.kind == "c" else a) * b
    return products.sum(-1, products.dtype)


_ON_FLOATS: dict[np.ufunc, Callable[[Any], Any]] = {
    **dict.fromkeys([np.radians, np.deg2rad], lambda x: x * (math.pi / 180)),
    **dict.fromkeys([np.degrees, np.rad2deg], lambda x: x * (180 / math.pi)),
    np.fabs: abs,
    np.rint: partial(run, "round"),
    np.exp2: partial(run, "pow", 2.0),
}
_CALLS: dict[np.ufunc, Callable[..., Any]] = {
    **{ufunc: _converting(ufunc, call) for ufunc, call in _ON_FLOATS.items()},
    np.fmax: _passing_over_nan(np.maximum),
    np.fmin: _passing_over_nan(np.minimum),
    np.divmod: lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)),
    np.vecdot: _vecdot,
    **{
        ufunc: partial(run, name)
        for name in OPS
        if isinstance(ufunc := getattr(np, name, None), np.ufunc)
    },
}
_FOLDS: dict[tuple[np.ufunc, str], Callable[..., Any]] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.logical_and, "reduce"): np.all,
    (np.logical_or, "reduce"): np.any,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
}


def apply(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if method == "__call__" and (call := _CALLS.get(ufunc)):
        out = options.pop("out", None)
        if options:
            raise unsupported(f"{next(iter(options))}= in {ufunc.__name__}")
        if out is not None and (len(out) > 1 or not isinstance(out[0], OnDevice)):
            advice = "write `a = a + b` for `a += b`"
            raise unsupported(f"{ufunc.__name__} into a NumPy array, by out= or in place", advice)
        result = call(*map(as_operand, inputs))
        return result if out is None else out[0]._overwrite(fit_into(out[0], result))
    if method == "outer" and ufunc.signature is None and ufunc in _CALLS:
        a, b = map(as_array, inputs)
        return ufunc(a.reshape(a.shape + (1,) * b.ndim), b, **options)
    if fold := _FOLDS.get((ufunc, method)):
        return fold(*inputs, **{"axis": 0, **options})
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    raise unsupported(f"the ufunc {name}")


def fit_into(target: OnDevice, result: Any) -> Any:
    """Converts a result as NumPy does when it writes one into an existing array."""
    fits = np.broadcast_shapes(result.shape, target.shape) == target.shape
    if not fits or not np.can_cast(result.dtype, target.dtype, "same_kind"):
        message = f"a result of {result._spec} cannot be written into {target._spec}"
        raise InvalidArgument(message, "BAD_OP")
    result = result.astype(target.dtype, copy=False)
    return result if result.shape == target.shape else np.broadcast_to(result, target.shape).copy()
