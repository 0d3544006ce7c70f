"""Ops that order elements. As in NumPy, NaN counts as the largest value."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deviced.common.ops.attributes import choice, flag, integer, one_axis, resized
from deviced.common.ops.table import Placement, Plan, op
from deviced.common.spec import Spec

_INDEX = np.dtype(np.int64)


def _sorted(x: NDArray[Any], axis: int, descending: bool, stable: bool) -> NDArray[Any]:
    if descending:
        return np.flip(np.sort(np.flip(x, axis), axis, stable=stable), axis)
    return np.sort(x, axis, stable=stable)


def _order(x: NDArray[Any], axis: int, descending: bool, stable: bool = True) -> NDArray[Any]:
    if descending:
        # Flipping before and after keeps equal elements in their first order.
        from_the_end = np.flip(np.argsort(np.flip(x, axis), axis, stable=stable), axis)
        return np.asarray(x.shape[axis] - 1 - from_the_end)
    return np.argsort(x, axis, stable=stable)


def _top(x: NDArray[Any], k: int, axis: int, mode: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the first k of a stable sort, in linear time except in rows with a tie at the cut."""
    rows = np.moveaxis(x, axis, -1)
    largest = mode == "largest"
    cut = rows.shape[-1] - k if largest else k - 1
    split = np.argpartition(rows, cut)
    chosen = np.sort(split[..., cut:] if largest else split[..., :k])
    last = np.take_along_axis(rows, split[..., cut : cut + 1], -1)
    equal = rows == last
    tied = equal.sum(-1) != np.take_along_axis(equal, chosen, -1).sum(-1)
    tied |= np.isnan(last[..., 0])
    if tied.any():
        chosen[tied] = _order(rows[tied], -1, largest)[..., :k]
    ranking = _order(np.take_along_axis(rows, chosen, -1), -1, largest)
    indices = np.moveaxis(np.take_along_axis(chosen, ranking, -1), -1, axis)
    return np.take_along_axis(x, indices, axis), indices


def _sorting(function: Any, x: Spec, result: Spec, axis: Any, descending: Any, stable: Any) -> Plan:
    attributes = {
        "axis": one_axis(axis, x.ndim),
        "descending": flag("descending", descending),
        "stable": flag("stable", stable),
    }
    scratch_bytes = result.nbytes if descending or stable else 0
    compute = partial(function, **attributes)
    return Plan((result,), compute, Placement.FRESH, attributes, scratch_bytes, 8 * x.size)


@op("sort")
def _sort(x: Spec, /, *, axis: int = -1, descending: bool = False, stable: bool = False) -> Plan:
    return _sorting(_sorted, x, x, axis, descending, stable)


@op("argsort")
def _argsort(x: Spec, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Plan:
    return _sorting(_order, x, Spec(x.shape, _INDEX), axis, descending, stable)


@op("top_k", results=2)
def _top_k(x: Spec, /, *, k: int, axis: int = -1, mode: str = "largest") -> Plan:
    k, axis = integer("k", k), one_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, and the axis has {x.shape[axis]} elements")
    attributes: dict[str, Any] = {
        "k": k,
        "axis": axis,
        "mode": choice("mode", mode, "largest", "smallest"),
    }
    shape = resized(x, axis, k)
    outputs = Spec(shape, x.dtype), Spec(shape, _INDEX)
    scratch_bytes = 2 * x.size * _INDEX.itemsize
    return Plan(outputs, partial(_top, **attributes), Placement.FRESH, attributes, scratch_bytes)
