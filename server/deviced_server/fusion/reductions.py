"""Spells reductions in folds, and splits a fold into stages where one kernel would be slow."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from deviced.common.ops import Op
from deviced.common.ops.attributes import axis_set
from deviced.common.spec import Spec
from deviced_server.fusion import indices
from deviced_server.fusion.network import BOOL, NeedsLibrary, Network
from deviced_server.fusion.nodes import Kind, Ref

_FOLDS = {
    **dict.fromkeys(["sum", "count_nonzero", "mean", "var", "std"], "add"),
    "prod": "multiply",
    "max": "maximum",
    "any": "maximum",
    "min": "minimum",
    "all": "minimum",
}
_POSITIONS = {"argmax": "maximum", "argmin": "minimum"}
OPS = (*_FOLDS, *_POSITIONS)


@dataclass(frozen=True)
class Cutting:
    """How a device likes its reductions cut."""

    # One of up to this many bytes stays whole.
    whole_bytes: int
    # Rows are cut into pieces of `piece` elements when there are fewer than `rows` to share out.
    rows: int
    piece: int
    # A stage folds about this many bytes of columns at a time, and at least `depth` rows.
    column_bytes: int
    depth: int


def spell(net: Network, op: Op, x: Ref, cutting: Cutting | None) -> Ref:
    """The result may still be in the working type."""
    (result,), name = op.outputs, op.name
    axes = axis_set(op.attributes["axis"], len(x.shape))
    if name in _POSITIONS:
        return net.reshape(_position_of(net, _POSITIONS[name], x, axes, cutting), result.shape)
    # In another order, a product could overflow where NumPy's does not.
    if name == "prod" and result.dtype.kind == "f" and not net.is_for_accelerator:
        raise NeedsLibrary
    fold = _FOLDS[name]
    if result.dtype == BOOL:
        fold = {"add": "maximum", "multiply": "minimum"}.get(fold, fold)
    count = math.prod(x.shape[each] for each in axes)
    x = net.convert(x, BOOL) if name == "count_nonzero" or result.dtype == BOOL else x
    x = net.working(x, _accumulator(fold, x.dtype, result.dtype, count))
    folded = _fold(net, fold, x, axes, cutting)
    if name in ("mean", "var", "std"):
        total = folded if x.dtype.kind == "f" else net.convert(folded, np.dtype(float))
        folded = net.apply("divide", total, count)
    if name in ("var", "std"):
        deviations = net.apply("subtract", x, folded)
        squares = _fold(net, fold, net.apply("multiply", deviations, deviations), axes, cutting)
        folded = net.apply("divide", squares, max(count - op.attributes["correction"], 0))
    return net.reshape(net.apply("sqrt", folded) if name == "std" else folded, result.shape)


def _accumulator(
    fold: str, term: np.dtype[Any], result: np.dtype[Any], count: int
) -> np.dtype[Any]:
    """Returns the quickest type in which the fold gives the same result."""
    if result == BOOL:
        return np.dtype(np.uint8)
    is_narrow = term.kind in "biu" and count << 8 * term.itemsize < 1 << 31
    return np.dtype(np.int32) if fold == "add" and is_narrow and result.char in "lL" else result


def _position_of(
    net: Network, fold: str, x: Ref, axes: tuple[int, ...], cutting: Cutting | None
) -> Ref:
    """Returns the first position that holds the extreme, or a NaN."""
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    positions = net.reshape(net.positions(count := math.prod(shape)), shape)
    x = net.working(x, x.dtype)
    is_it = net.apply("equal", x, _fold(net, fold, x, axes, cutting))
    if x.dtype.kind == "f":
        is_it = net.apply("bitwise_or", is_it, net.apply("not_equal", x, x))
    return _fold(net, "minimum", net.apply("where", is_it, positions, count), axes, cutting)


def _fold(net: Network, name: str, x: Ref, axes: tuple[int, ...], cutting: Cutting | None) -> Ref:
    """Keeps the folded axes, with size 1."""
    axes = tuple(each for each in axes if x.shape[each] > 1)
    if not axes:
        return net.apply("add", x, 0) if name == "add" else x  # As NumPy's sum drops a -0.0.
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    piece = _piece(x, axes, cutting) if cutting else None
    if piece is None:
        return net.add(Kind.REDUCE, name, Spec(shape, x.dtype), [x], axes)

    first, *others = axes
    length = x.shape[first]
    wanted = piece // math.prod(x.shape[each] for each in others)
    if wanted <= 1:
        return _fold(net, name, _fold(net, name, x, tuple(others), cutting), (first,), cutting)
    near = sorted(
        range(max(wanted // 2, 2), min(2 * wanted, length)), key=lambda n: abs(n - wanted)
    )
    step = next((each for each in near if length % each == 0), wanted)
    cut = length - length % step
    pieces = (*x.shape[:first], cut // step, step, *x.shape[first + 1 :])
    whole = net.reshape(_part(x, first, slice(cut)), pieces)
    partial = _fold(net, name, whole, tuple(each + 1 for each in axes), None)
    folded = net.reshape(_fold(net, name, partial, (first,), cutting), shape)
    if cut == length:
        return folded
    return net.apply(name, folded, _fold(net, name, _part(x, first, slice(cut, None)), axes, None))


def _piece(x: Ref, axes: tuple[int, ...], cutting: Cutting) -> int | None:
    """Returns how many elements a first stage should fold into each of its results, if any."""
    if x.size * x.dtype.itemsize <= cutting.whole_bytes:
        return None
    count = math.prod(x.shape[each] for each in axes)
    strides = indices.strides_of(x.place, len(x.shape))
    nearest = min(range(len(strides)), key=lambda axis: abs(strides[axis]) or math.inf)
    if nearest in axes:
        piece = cutting.piece if x.size // count < cutting.rows else count
    else:
        row_bytes = min(abs(strides[each]) or 1 for each in axes) * x.dtype.itemsize
        piece = max(cutting.depth, cutting.column_bytes // row_bytes)
    return piece if count > 2 * piece else None


def _part(x: Ref, axis: int, chosen: slice) -> Ref:
    return x.sliced(tuple(chosen if each == axis else slice(None) for each in range(len(x.shape))))
