"""Ops that fold or scan along axes.

None of them is given `out`: with it, NumPy would accumulate in the result's type.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deviced.common.ops.attributes import axis_set, dtype_name, flag, one_axis, real, resized
from deviced.common.ops.table import Placement, Plan, Planner, cast_bytes, op, sample, would_stall
from deviced.common.spec import Spec

Function = Callable[..., Any]

_NEED_AN_ELEMENT = (np.min, np.max, np.argmin, np.argmax)


def _reduce(
    function: Function, x: Spec, axis: Any, keepdims: Any, scratch_bytes: int = 0, **options: Any
) -> Plan:
    axes = axis_set(axis, x.ndim)
    keepdims = flag("keepdims", keepdims)
    if function in _NEED_AN_ELEMENT and any(x.shape[each] == 0 for each in axes):
        raise ValueError("an axis to reduce is empty")
    shape = [
        1 if i in axes else size for i, size in enumerate(x.shape) if keepdims or i not in axes
    ]
    # `correction` does not change the type, and on one element it would warn.
    typed = {name: value for name, value in options.items() if name != "correction"}
    dtype = np.asarray(function(sample(x), **typed)).dtype
    canonical_axis = None if len(axes) == x.ndim else axes[0] if len(axes) == 1 else axes
    attributes = {"axis": canonical_axis, "keepdims": keepdims, **options}
    compute = partial(function, **attributes)
    return Plan((Spec(shape, dtype),), compute, Placement.FRESH, attributes, scratch_bytes)


def _plain(function: Function) -> Planner:
    def plan(x: Spec, /, *, axis: Any = None, keepdims: bool = False) -> Plan:
        return _reduce(function, x, axis, keepdims)

    return plan


def _accumulating(function: Function) -> Planner:
    def plan(x: Spec, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Plan:
        return _reduce(function, x, axis, keepdims, dtype=dtype_name(dtype))

    return plan


def _spread(function: Function) -> Planner:
    def plan(x: Spec, /, *, axis: Any = None, correction: Any = 0, keepdims: bool = False) -> Plan:
        deviations = x.nbytes if x.dtype.kind in "fc" else x.size * 8
        correction = float(real("correction", correction))
        return _reduce(function, x, axis, keepdims, deviations, correction=correction)

    return plan


def _position(function: Function) -> Planner:
    def plan(x: Spec, /, *, axis: Any = None, keepdims: bool = False) -> Plan:
        axis = None if axis is None else one_axis(axis, x.ndim)
        transposed = 0 if axis in (None, x.ndim - 1) else x.nbytes
        return _reduce(function, x, axis, keepdims, transposed)

    return plan


def _scan(function: Function) -> Planner:
    def plan(
        x: Spec, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Plan:
        if axis is None and x.ndim > 1:
            raise ValueError("an array of more than one axis needs axis=")
        line = Spec(x.shape or 1, x.dtype)
        axis = one_axis(0 if axis is None else axis, line.ndim)
        include_initial = flag("include_initial", include_initial)
        attributes = {"axis": axis, "dtype": dtype_name(dtype), "include_initial": include_initial}
        compute = partial(function, **attributes)
        shape = resized(line, axis, line.shape[axis] + include_initial)
        result = Spec(shape, compute(sample(x)).dtype)
        if would_stall(result.size // max(shape[axis], 1), shape[axis]):
            compute = partial(_line_by_line, function, result, axis, include_initial)
        scratch_bytes = cast_bytes(x, result.dtype) + include_initial * result.nbytes
        return Plan((result,), compute, Placement.FRESH, attributes, scratch_bytes)

    return plan


def _line_by_line(
    function: Function, result: Spec, axis: int, include_initial: bool, x: NDArray[Any]
) -> NDArray[Any]:
    out = np.empty(result.shape, result.dtype)
    lines, targets = (np.moveaxis(a, axis, -1) for a in (x.astype(out.dtype, copy=False), out))
    for index in np.ndindex(lines.shape[:-1]):
        function(lines[index], dtype=out.dtype, out=targets[index], include_initial=include_initial)
    return out


for _planner, _names in (
    (_plain, "all any count_nonzero max min"),
    (_accumulating, "mean prod sum"),
    (_spread, "std var"),
    (_position, "argmax argmin"),
    (_scan, "cumulative_prod cumulative_sum"),
):
    for _name in _names.split():
        op(_name)(_planner(getattr(np, _name)))
