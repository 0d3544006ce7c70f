"""NumPy's functions that compute or make arrays, where no op does just the same."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from deviced.common.errors import InvalidArgument
from deviced.common.ops.table import phantom
from deviced.habits.base import OnDevice, as_array, as_operand, leader_of, run, unsupported
from deviced.habits.functions import FUNCTIONS, Function, implements
from deviced.habits.indexing import along

# What a spec alone answers


def _of_specs(function: Function, /, *arguments: Any, **options: Any) -> Any:
    def stand_in(x: Any) -> Any:
        if not isinstance(x, OnDevice):
            return x
        return x.dtype.type(1).item() if x._is_number else phantom(x._spec)

    return function(*map(stand_in, arguments), **options)


for _function in (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj):
    implements(_function)(partial(_of_specs, _function))


# Elementwise


@implements(np.where)
def _where(condition: Any, x: Any, y: Any, /) -> Any:
    return run("where", *map(as_operand, (condition, x, y)))


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = (min if a_min is None else a_min, max if a_max is None else a_max)
    return run("clip", as_array(a), *(x if x is None else as_operand(x) for x in bounds))


implements(np.around)(FUNCTIONS[np.round])
implements(np.real)(lambda val: val.real)
implements(np.imag)(lambda val: val.imag)


@implements(np.astype)
def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    x = as_array(x)
    return x if not copy and x.dtype == dtype else run("astype", x, dtype=dtype)


implements(np.copy)(lambda a: _astype(a, a.dtype))


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if (x := as_array(x)).dtype.kind == "c":
        raise unsupported("numpy.nan_to_num of complex numbers")
    if x.dtype.kind != "f":
        return x.copy()
    largest = np.finfo(x.dtype).max
    result = np.where(x == math.inf, largest if posinf is None else posinf, x)
    result = np.where(x == -math.inf, -largest if neginf is None else neginf, result)
    return np.where(np.isnan(x), nan, result).astype(x.dtype, copy=False)


# Reductions and scans


def _spread(name: str) -> Function:
    def spread(
        a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False, correction: Any = 0
    ) -> Any:
        correction = ddof or correction
        return run(name, as_array(a), axis=axis, correction=correction, keepdims=bool(keepdims))

    return spread


def _scan(name: str) -> Function:
    def scan(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        return run(name, np.ravel(a) if axis is None else a, axis=axis, dtype=dtype)

    return scan


implements(np.std)(_spread("std"))
implements(np.var)(_spread("var"))
implements(np.amax)(FUNCTIONS[np.max])
implements(np.amin)(FUNCTIONS[np.min])
implements(np.cumsum)(_scan("cumulative_sum"))
implements(np.cumprod)(_scan("cumulative_prod"))


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    if n < 0:
        raise InvalidArgument(f"diff: the order {n} is negative", "BAD_OP")
    for _ in range(n):
        later, earlier = along(a, axis, slice(1, None)), along(a, axis, slice(-1))
        a = later != earlier if a.dtype.kind == "b" else later - earlier
    return a


# Ordering


def _sorting(name: str) -> Function:
    def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
        a, axis = (np.ravel(a), 0) if axis is None else (a, axis)
        return run(name, a, axis=axis, stable=bool(stable) or kind in ("stable", "mergesort"))

    return sort


implements(np.sort)(_sorting("sort"))
implements(np.argsort)(_sorting("argsort"))


# Linear algebra


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim:
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Any:
    a, b = as_array(a), as_array(b)
    return _tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return np.ravel(as_array(a))[:, None] * np.ravel(as_array(b))


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    of_a, of_b = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    of_a, of_b = normalize_axis_tuple(of_a, a.ndim), normalize_axis_tuple(of_b, b.ndim)
    summed = [a.shape[each] for each in of_a]
    if summed != [b.shape[each] for each in of_b]:
        raise InvalidArgument(f"the axes to sum differ between {a.shape} and {b.shape}", "BAD_OP")
    a = np.moveaxis(a, of_a, range(-len(summed), 0))
    b = np.moveaxis(b, of_b, range(len(summed)))
    rows, columns = a.shape[: a.ndim - len(summed)], b.shape[len(summed) :]
    inner = math.prod(summed)
    product = a.reshape(math.prod(rows), inner) @ b.reshape(inner, math.prod(columns))
    return product.reshape(rows + columns)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_array(x)
    x = x if x.dtype.kind in "fc" else x.astype(float)
    axes = len(normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim))
    if (ord, axis) == (None, None) or (ord, axes) in ((None, 1), (2, 1), (None, 2), ("fro", 2)):
        squares = (x.conj() * x).real if x.dtype.kind == "c" else x * x
        return np.sqrt(squares.sum(axis, keepdims=keepdims))
    folds: dict[float, Function] = {1: np.sum, math.inf: np.max, -math.inf: np.min}
    if axes == 1 and ord in folds:
        return folds[ord](abs(x), axis, keepdims=keepdims)
    raise unsupported(f"numpy.linalg.norm with ord={ord!r} over {axes} axes")


# Fourier transforms


def _along_several_axes(name: str, default_axes: Any) -> Function:
    def transform(a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None) -> Any:
        axes = tuple(range(-len(s), 0)) if axes is None and s is not None else axes
        return run(name, a, s=s, axes=axes, norm=norm)

    return transform


for _name in ("fft", "ifft", "rfft", "irfft"):
    implements(getattr(np.fft, f"{_name}n"))(_along_several_axes(f"{_name}n", None))
    implements(getattr(np.fft, f"{_name}2"))(_along_several_axes(f"{_name}n", (-2, -1)))


# Creation


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
    return leader_of((a, fill_value))._run(
        "full", (as_operand(fill_value),), {"shape": shape, "dtype": dtype}
    )


def _filled_like(name: str) -> Function:
    def fill(a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
        shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
        return a._run(name, (), {"shape": shape, "dtype": dtype})

    return fill


for _name in ("zeros", "ones", "empty"):
    implements(getattr(np, f"{_name}_like"))(_filled_like(_name))


def _triangle(keeps: Function) -> Function:
    def triangle(m: Any, k: Any = 0) -> Any:
        rows, columns = (m._run("arange", (), {"stop": n}) for n in (m.shape[-2:] * 2)[:2])
        return np.where(keeps(rows[:, None] + k, columns), m, m.dtype.type(0))

    return triangle


implements(np.tril)(_triangle(operator.ge))
implements(np.triu)(_triangle(operator.le))
