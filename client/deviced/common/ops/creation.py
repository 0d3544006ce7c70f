"""Ops that make arrays."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deviced.common.ops.attributes import dtype_name, flag, integer, integers, real
from deviced.common.ops.elementwise import assign
from deviced.common.ops.table import Operand, Placement, Plan, Planner, op, sample
from deviced.common.spec import Spec


def _constant(value: int) -> Planner:
    def plan(*, shape: Any, dtype: Any = None) -> Plan:
        result = Spec(integers("shape", shape), dtype)
        attributes = {"shape": result.shape, "dtype": result.dtype.name}
        return Plan((result,), partial(assign, value), Placement.OUT, attributes)

    return plan


# Arrays are immutable and pooled memory holds others' data, so `empty` can only be `zeros`.
for _name, _value in {"zeros": 0, "ones": 1, "empty": 0}.items():
    op(_name, does_no_arithmetic=True, is_array_in_numpy=True)(_constant(_value))


@op("full", takes_scalars=True, keyword_operands=("fill_value",), is_array_in_numpy=True)
def _full(fill_value: Operand, /, *, shape: Any, dtype: Any = None) -> Plan:
    if fill_value is type(None):
        raise TypeError("fill_value is missing")
    if isinstance(fill_value, Spec) and fill_value.ndim:
        raise ValueError("fill_value must be one number; for an array, use broadcast_to")
    dtype = np.asarray(sample(fill_value)).dtype if dtype is None else dtype
    result = Spec(integers("shape", shape), dtype)
    attributes = {"shape": result.shape, "dtype": result.dtype.name}
    return Plan((result,), assign, Placement.OUT, attributes)


@op("arange")
def _arange(*, start: Any = 0, stop: Any, step: Any = 1, dtype: Any = None) -> Plan:
    start, stop, step = real("start", start), real("stop", stop), real("step", step)
    if step == 0:
        raise ValueError("step is 0")
    dtype = np.result_type(*map(np.asarray, (start, stop, step))) if dtype is None else dtype
    steps = (stop - start) / step
    # A quotient that underflows to 0 still holds `start`.
    underflowed = steps == 0 and stop != start and (stop > start) == (step > 0)
    result = Spec(1 if underflowed else max(math.ceil(steps), 0), dtype)
    if result.dtype.kind == "b":
        raise TypeError("the type must be numeric")
    np.array([start, start + step][: result.size], result.dtype)  # Raises if they do not fit.
    attributes: dict[str, Any] = {"start": start, "stop": stop, "step": step}
    attributes["dtype"] = result.dtype.name
    return Plan((result,), partial(np.arange, **attributes), Placement.FRESH, attributes)


@op("linspace")
def _linspace(*, start: Any, stop: Any, num: int, dtype: Any = None, endpoint: bool = True) -> Plan:
    result = Spec(integer("num", num), dtype)
    attributes: dict[str, Any] = {
        "start": float(real("start", start)),
        "stop": float(real("stop", stop)),
        "num": result.size,
        "dtype": result.dtype.name,
        "endpoint": flag("endpoint", endpoint),
    }
    compute = partial(np.linspace, **attributes)
    return Plan((result,), compute, Placement.FRESH, attributes, scratch_bytes=8 * result.size)


@op("eye")
def _eye(*, n_rows: int, n_cols: int | None = None, k: int = 0, dtype: Any = None) -> Plan:
    result = Spec((n_rows, n_rows if n_cols is None else n_cols), dtype)
    (n_rows, n_cols), k = result.shape, integer("k", k)
    attributes = {"n_rows": n_rows, "n_cols": n_cols, "k": k, "dtype": dtype_name(result.dtype)}

    def compute() -> NDArray[Any]:
        # `np.eye` would touch each fresh page while no other thread can run.
        made = np.full(result.shape, 0, result.dtype)
        np.fill_diagonal(made[max(-k, 0) :, max(k, 0) :], 1)
        return made

    return Plan((result,), compute, Placement.FRESH, attributes)
