"""`x[key]`: basic indexing is one slice, and indexing by arrays of integers is a take."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from deviced.common.errors import InvalidArgument
from deviced.habits.base import as_array, run, unsupported


def index(x: Any, key: Any) -> Any:
    items = list(key) if isinstance(key, tuple) else [key]
    if all(_is_basic(each) or isinstance(each, int | np.integer) for each in items):
        return run("slice", x, key=tuple(items))

    picked = _pick(x, items)
    numbers = (
        type(each) is int or getattr(each, "_is_number", False)
        for each in items
        if not _is_basic(each)
    )
    return picked._as_view_of(x) if all(numbers) else picked


def along(x: Any, axis: int, item: Any) -> Any:
    return x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (item,)]


def _pick(x: Any, items: list[Any]) -> Any:
    # Beside an array, a plain integer counts as one.
    places = [place for place, each in enumerate(items) if not _is_basic(each)]
    indices = [_as_indices(items[place]) for place in places]
    rest = tuple(each if _is_basic(each) else slice(None) for each in items)
    x = x if all(each == slice(None) for each in rest) else run("slice", x, key=rest)
    ellipsis = rest.index(...) if ... in rest else len(rest)
    axes = [place if place < ellipsis else place + x.ndim - len(rest) for place in places]
    if max(axes) >= x.ndim:
        raise InvalidArgument(f"too many indices for {x._spec}", "BAD_OP")
    if places[-1] - places[0] >= len(places):  # NumPy puts scattered axes first.
        x, axes = np.moveaxis(x, axes, range(len(axes))), list(range(len(axes)))
    return _take_from_adjacent_axes(x, axes[0], indices)


def _take_from_adjacent_axes(x: Any, first: int, indices: list[Any]) -> Any:
    if len(indices) == 1:
        return run("take", x, indices[0], axis=first)
    end = first + len(indices)
    flat: Any = 0
    for size, chosen in zip(x.shape[first:end], indices, strict=True):
        # Taking from a range checks each index against its own axis, and wraps negative ones.
        positions = x._run("arange", (), {"stop": size})
        flat = flat * size + run("take", positions, chosen)
    merged = x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])
    return run("take", merged, flat, axis=first)


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, slice)


def _as_indices(item: Any) -> Any:
    indices = as_array(item)
    if indices.dtype.kind == "b":
        raise unsupported("indexing by a mask", "its shape depends on values, so use np.where")
    return indices
