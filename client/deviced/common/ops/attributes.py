"""Checks of op attributes. Each returns the value in its canonical spelling."""

import numbers
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from deviced.common.spec import Spec, device_dtype


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def integers(name: str, value: Any) -> tuple[int, ...]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(integer(name, item) for item in items)


def real(name: str, value: Any) -> int | float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def choice(name: str, value: Any, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return str(value)


def dtype_name(value: Any) -> str | None:
    return None if value is None else device_dtype(value).name


def one_axis(value: Any, ndim: int) -> int:
    return normalize_axis_index(integer("axis", value), ndim)


def ordered_axes(value: Any, ndim: int) -> tuple[int, ...]:
    """None means every axis."""
    return normalize_axis_tuple(range(ndim) if value is None else integers("axis", value), ndim)


def axis_set(value: Any, ndim: int) -> tuple[int, ...]:
    return tuple(sorted(ordered_axes(value, ndim)))


def resized(spec: Spec, axis: int, *sizes: int) -> tuple[int, ...]:
    """Returns the shape with these sizes in place of one axis."""
    return (*spec.shape[:axis], *sizes, *spec.shape[axis + 1 :])
