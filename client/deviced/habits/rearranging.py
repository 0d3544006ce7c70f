"""NumPy's functions that rearrange, join, split and select."""

import itertools
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from deviced.common.errors import InvalidArgument
from deviced.common.ops.table import phantom
from deviced.habits.base import as_array, check_fixed, run, unsupported
from deviced.habits.functions import Function, implements
from deviced.habits.indexing import along


@implements(np.reshape)
def _reshape(a: Any, /, shape: Any) -> Any:
    return run("reshape", as_array(a), shape=shape)


def _reshaping(function: Function, /, a: Any, *arguments: Any, **options: Any) -> Any:
    return _reshape(a, function(phantom(a._spec), *arguments, **options).shape)


implements(np.ravel)(lambda a: _reshape(a, -1))
implements(np.squeeze)(partial(_reshaping, np.squeeze))
implements(np.expand_dims)(partial(_reshaping, np.expand_dims))
implements(np.atleast_1d)(lambda a, /: _reshaping(np.atleast_1d, a))
implements(np.atleast_2d)(lambda a, /: _reshaping(np.atleast_2d, a))
implements(np.flipud)(lambda m: np.flip(m, 0))
implements(np.fliplr)(lambda m: np.flip(m, 1))


def _permuting(function: Function, /, a: Any, *arguments: Any, **options: Any) -> Any:
    """NumPy shows where each axis goes, on an empty array whose strides number them."""
    numbered = np.ndarray((0,) * a.ndim, "u1", b"", strides=tuple(range(a.ndim)))
    return run("permute_dims", as_array(a), axes=function(numbered, *arguments, **options).strides)


for _function in (np.swapaxes, np.moveaxis, np.matrix_transpose):
    implements(_function)(partial(_permuting, _function))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(np.broadcast_to(each, shape) for each in arrays)


# Joining and splitting


@implements(np.concatenate)
def _concatenate(arrays: Any, /, axis: Any = 0) -> Any:
    return run("concat", *map(as_array, arrays), axis=axis)


@implements(np.vstack)
def _vstack(tup: Any) -> Any:
    return _concatenate(map(np.atleast_2d, tup))


@implements(np.hstack)
def _hstack(tup: Any) -> Any:
    arrays = list(map(np.atleast_1d, tup))
    return _concatenate(arrays, 0 if arrays[0].ndim == 1 else 1)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return _concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in map(as_array, tup)], 1)


def _splitting(function: Function) -> Function:
    def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
        check_fixed("split", cuts := indices_or_sections)
        if np.ndim(cuts) == 0:
            pieces = function(phantom(ary._spec), cuts, axis)
            cuts = list(itertools.accumulate(each.shape[axis] for each in pieces[:-1]))
        return [along(ary, axis, slice(*pair)) for pair in itertools.pairwise([0, *cuts, None])]

    return split


implements(np.split)(_splitting(np.split))
implements(np.array_split)(_splitting(np.array_split))
implements(np.unstack)(lambda x, /, *, axis=0: tuple(np.moveaxis(x, axis, 0)))


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    check_fixed("roll", shift, axis)
    if axis is None:
        return _roll(np.ravel(a), shift, 0).reshape(a.shape)
    for places, each in np.broadcast(shift, axis):
        cut = -int(places) % (a.shape[normalize_axis_index(each, a.ndim)] or 1)
        a = _concatenate([along(a, each, slice(cut, None)), along(a, each, slice(cut))], each)
    return a


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise unsupported(f"numpy.pad with mode={mode!r}")
    check_fixed("pad", pad_width, constant_values)
    widths, fills = (np.broadcast_to(x, (array.ndim, 2)) for x in (pad_width, constant_values))
    for axis, (both, values) in enumerate(zip(widths, fills.astype(array.dtype), strict=True)):
        if mode == "constant":
            shapes = ((*array.shape[:axis], each, *array.shape[axis + 1 :]) for each in both)
            pairs = zip(values, shapes, strict=True)
            before, after = (np.full_like(array, value, shape=shape) for value, shape in pairs)
            array = _concatenate([before, array, after], axis)
        else:
            array = _take(array, np.pad(np.arange(array.shape[axis]), both, mode), axis)
    return array


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    check_fixed("tile", reps)
    counts = tuple(reps) if np.ndim(reps) else (reps,)
    ndim = max(A.ndim, len(counts))
    counts, shape = ((1,) * (ndim - len(each)) + each for each in (counts, A.shape))
    pairs = list(zip(counts, shape, strict=True))
    spaced = _reshape(A, [size for each in shape for size in (1, each)])
    tiled = np.broadcast_to(spaced, [size for pair in pairs for size in pair]).copy()
    return tiled.reshape([count * size for count, size in pairs])


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    check_fixed("repeat", repeats)
    a, axis = (np.ravel(a), 0) if axis is None else (a, axis)
    return _take(a, np.arange(a.shape[axis]).repeat(repeats), axis)


# Selecting


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    a = as_array(a)
    return run("take", np.ravel(a) if axis is None else a, as_array(indices), axis=axis)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = (np.ravel(arr), 0) if axis is None else (arr, axis)
    if indices.ndim != arr.ndim:
        raise InvalidArgument("take_along_axis: the operands differ in their ranks", "BAD_OP")
    key: list[Any] = list(np.indices(arr.shape, sparse=True))
    key[normalize_axis_index(axis, arr.ndim)] = indices
    if isinstance(arr, np.ndarray):  # Its own indexing would download the indices.
        arr = indices._run("reshape", (arr,), {"shape": arr.shape})
    return arr[tuple(key)]
