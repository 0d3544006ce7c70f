"""Ops that rearrange and select elements. Arrays are always contiguous, so most of them copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deviced.common.errors import InvalidArgument
from deviced.common.ops.attributes import axis_set, integers, one_axis, ordered_axes, resized
from deviced.common.ops.table import Placement, Plan, cast_bytes, op, phantom
from deviced.common.spec import Spec

View = Callable[[NDArray[Any]], Any]

_moving = partial(op, does_no_arithmetic=True)
_viewing = partial(_moving, is_view_in_numpy=True)


def _relabel(x: Spec, shape: tuple[int, ...], /, **attributes: Any) -> Plan:
    result = Spec(shape, x.dtype)
    return Plan((result,), lambda array: array.reshape(shape), Placement.VIEW, attributes)


def _copy_of(view: View, x: Spec, /, **attributes: Any) -> Plan:
    result = Spec(view(phantom(x)).shape, x.dtype)
    return Plan(
        (result,), lambda array, out: np.copyto(out, view(array)), Placement.OUT, attributes
    )


@_viewing("reshape")
def _reshape(x: Spec, /, *, shape: Any) -> Plan:
    shape = phantom(x).reshape(integers("shape", shape)).shape
    return _relabel(x, shape, shape=shape)


@_viewing("expand_dims")
def _expand_dims(x: Spec, /, *, axis: int = 0) -> Plan:
    axis = one_axis(axis, x.ndim + 1)
    return _relabel(x, np.expand_dims(phantom(x), axis).shape, axis=axis)


@_viewing("squeeze")
def _squeeze(x: Spec, /, *, axis: Any) -> Plan:
    axis = axis_set(integers("axis", axis), x.ndim)
    return _relabel(x, phantom(x).squeeze(axis).shape, axis=axis)


@_viewing("permute_dims")
def _permute_dims(x: Spec, /, *, axes: Any = None) -> Plan:
    axes = ordered_axes(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    return _copy_of(lambda array: array.transpose(axes), x, axes=axes)


@_viewing("broadcast_to")
def _broadcast_to(x: Spec, /, *, shape: Any) -> Plan:
    shape = Spec(integers("shape", shape), x.dtype).shape
    return _copy_of(lambda array: np.broadcast_to(array, shape), x, shape=shape)


@_viewing("flip")
def _flip(x: Spec, /, *, axis: Any = None) -> Plan:
    axis = axis_set(axis, x.ndim)
    return _copy_of(lambda array: np.flip(array, axis), x, axis=axis)


def _canonical_index(item: int | slice, size: int) -> int | slice:
    picked = range(size)[item]
    if isinstance(picked, int):
        return picked
    if len(picked) <= 1:
        return slice(picked[0], picked[0] + 1, 1) if picked else slice(0, 0, 1)
    stop = picked[-1] + (1 if picked.step > 0 else -1)
    return slice(picked[0], None if stop < 0 else stop, picked.step)


@_viewing("slice")
def _slice(x: Spec, /, *, key: Any) -> Plan:
    items = list(key) if isinstance(key, tuple) else [key]
    for item in items:
        is_basic = item is None or item is ... or isinstance(item, int | np.integer | slice)
        if not is_basic or isinstance(item, bool):
            raise TypeError(
                "key takes integers, slices, None and ...; for an index array, use take"
            )
    phantom(x)[tuple(items)]  # Raises NumPy's own message for a bad index.
    unnamed = x.ndim - sum(item is not None and item is not ... for item in items)
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * unnamed
    sizes = iter(x.shape)
    key = tuple(None if item is None else _canonical_index(item, next(sizes)) for item in items)
    return _copy_of(lambda array: array[key], x, key=key)


def _join(function: Any, arrays: tuple[Spec, ...], axis: int | None, shape: Any) -> Plan:
    result = Spec(shape, np.result_type(*{each.dtype for each in arrays}))
    return Plan(
        (result,), lambda *parts, out: function(parts, axis, out=out), Placement.OUT, {"axis": axis}
    )


@_moving("concat", takes_list=True)
def _concat(first: Spec, /, *others: Spec, axis: int | None = 0) -> Plan:
    arrays = (first, *others)
    if axis is None:
        return _join(np.concatenate, arrays, None, sum(each.size for each in arrays))
    axis = one_axis(axis, first.ndim)
    if any(
        each.ndim != first.ndim or resized(each, axis) != resized(first, axis) for each in others
    ):
        raise ValueError(f"the shapes differ outside axis {axis}")
    length = sum(each.shape[axis] for each in arrays)
    return _join(np.concatenate, arrays, axis, resized(first, axis, length))


@_moving("stack", takes_list=True)
def _stack(first: Spec, /, *others: Spec, axis: int = 0) -> Plan:
    axis = one_axis(axis, first.ndim + 1)
    if any(each.shape != first.shape for each in others):
        raise ValueError("the shapes differ")
    shape = (*first.shape[:axis], 1 + len(others), *first.shape[axis:])
    return _join(np.stack, (first, *others), axis, shape)


def out_of_bounds(index: int, shape: tuple[int, ...], axis: int) -> InvalidArgument:
    message = f"take: index {index} is out of bounds for axis {axis} of size {shape[axis]}"
    return InvalidArgument(message, "INDEX_OUT_OF_BOUNDS")


def _checked_take(x: NDArray[Any], indices: NDArray[Any], out: NDArray[Any], axis: int) -> None:
    # Checked as Python integers: a large uint64 would wrap to a valid negative index.
    size = x.shape[axis]
    for index in (int(indices.min()), int(indices.max())):
        if not -size <= index < size:
            raise out_of_bounds(index, x.shape, axis)
    np.take(x, indices.astype(np.intp, copy=False), axis, out=out, mode="wrap")


@_moving("take")
def _take(x: Spec, indices: Spec, /, *, axis: int | None = None) -> Plan:
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    if axis is None and x.ndim != 1:
        raise ValueError("an array that has not exactly one axis needs axis=")
    axis = one_axis(0 if axis is None else axis, x.ndim)
    if indices.size and not x.shape[axis]:
        raise ValueError("the axis to take from is empty")
    result = Spec(resized(x, axis, *indices.shape), x.dtype)
    compute = partial(_checked_take, axis=axis)
    scratch_bytes = cast_bytes(indices, np.dtype(np.intp))
    return Plan((result,), compute, Placement.OUT, {"axis": axis}, scratch_bytes)
