"""Discrete Fourier transforms."""

from functools import partial
from typing import Any

import numpy as np

from deviced.common.ops.attributes import (
    axis_set,
    choice,
    integer,
    integers,
    one_axis,
    ordered_axes,
)
from deviced.common.ops.table import Placement, Plan, Planner, op
from deviced.common.spec import Spec

_ALONG_ONE_AXIS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
_ALONG_SEVERAL_AXES = ("fftn", "ifftn", "rfftn", "irfftn")
TRANSFORMS = _ALONG_ONE_AXIS + _ALONG_SEVERAL_AXES

_TO_HALF_SPECTRUM = ("rfft", "ihfft", "rfftn")
_FROM_HALF_SPECTRUM = ("irfft", "hfft", "irfftn")


def _lengths(name: str, x: Spec, axes: tuple[int, ...], given: tuple[int, ...] | None) -> list[int]:
    """Returns the length of the signal along each axis."""
    if not axes:
        raise ValueError("there is no axis to transform")
    lengths = [x.shape[axis] for axis in axes] if given is None else list(given)
    if given is None and name in _FROM_HALF_SPECTRUM:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if len(lengths) != len(axes):
        raise ValueError("s and axes differ in length")
    if min(*lengths, *(x.shape[axis] for axis in axes)) < 1:
        raise ValueError("each axis to transform needs at least one point")
    return lengths


def _transform(name: str, x: Spec, lengths: dict[int, int], norm: Any, **attributes: Any) -> Plan:
    if name in _TO_HALF_SPECTRUM and x.dtype.kind == "c":
        raise TypeError("the operand must be real")
    function = getattr(np.fft, name)
    dtype = function(np.ones((2,) * min(len(lengths), 2), x.dtype)).dtype
    if name in _TO_HALF_SPECTRUM:
        last = list(lengths)[-1]
        lengths[last] = lengths[last] // 2 + 1
    result = Spec([lengths.get(axis, size) for axis, size in enumerate(x.shape)], dtype)
    attributes["norm"] = choice("norm", norm or "backward", "backward", "ortho", "forward")
    compute = partial(function, **attributes)
    return Plan((result,), compute, Placement.FRESH, attributes, scratch_bytes=result.nbytes)


def _along_one_axis(name: str) -> Planner:
    def plan(x: Spec, /, *, n: int | None = None, axis: int = -1, norm: Any = None) -> Plan:
        axis = one_axis(axis, x.ndim)
        (n,) = _lengths(name, x, (axis,), None if n is None else (integer("n", n),))
        return _transform(name, x, {axis: n}, norm, n=n, axis=axis)

    return plan


def _along_several_axes(name: str) -> Planner:
    def plan(x: Spec, /, *, s: Any = None, axes: Any = None, norm: Any = None) -> Plan:
        axes = ordered_axes(axes, x.ndim)
        s = tuple(_lengths(name, x, axes, None if s is None else integers("s", s)))
        return _transform(name, x, dict(zip(axes, s, strict=True)), norm, s=s, axes=axes)

    return plan


def _shift(name: str) -> Planner:
    def plan(x: Spec, /, *, axes: Any = None) -> Plan:
        axes = axis_set(axes, x.ndim)
        if not axes:
            raise ValueError("there is no axis to shift")
        return Plan(
            (x,), partial(getattr(np.fft, name), axes=axes), Placement.FRESH, {"axes": axes}
        )

    return plan


for _planner, _names in (
    (_along_one_axis, _ALONG_ONE_AXIS),
    (_along_several_axes, _ALONG_SEVERAL_AXES),
    (_shift, ("fftshift", "ifftshift")),
):
    for _name in _names:
        op(_name)(_planner(_name))
