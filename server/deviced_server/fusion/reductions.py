"""Spells reductions in folds, and splits a fold into stages where one kernel would be slow."""

import math
from dataclasses import dataclass

import numpy as np

from deviced.common.ops import Op
from deviced.common.ops.attributes import axis_set
from deviced.common.spec import Spec
from deviced_server.fusion import indices, scalar_ops
from deviced_server.fusion.network import NeedsLibrary, Network
from deviced_server.fusion.nodes import Kind, Ref

FOLDS = {
    **dict.fromkeys(["sum", "count_nonzero", "mean", "var", "std"], "add"),
    "prod": "multiply",
    "max": "maximum",
    "any": "maximum",
    "min": "minimum",
    "all": "minimum",
}


@dataclass(frozen=True)
class Staging:
    """How a device likes its reductions cut."""

    # One of up to this many bytes stays whole.
    whole_bytes: int
    # Rows are cut into pieces of `piece` elements when there are fewer than `rows` to share out.
    rows: int
    piece: int
    # A stage folds about this many bytes of columns at a time, and at least `depth` rows.
    column_bytes: int
    depth: int


def spell(net: Network, op: Op, x: Ref, staging: Staging | None) -> Ref:
    (result,), fold = op.outputs, FOLDS[op.name]
    axes = axis_set(op.attributes["axis"], len(x.shape))
    count = math.prod(x.shape[each] for each in axes)
    # In another order, a product could overflow where NumPy's does not.
    is_float_product = op.name == "prod" and result.dtype.kind == "f"
    is_float = result.dtype.kind == "f"
    if not scalar_ops.exists(fold, result.dtype) or is_float_product:
        raise NeedsLibrary
    if op.name in ("mean", "var", "std") and not is_float:
        raise NeedsLibrary
    x = net.convert(x, np.dtype(bool)) if op.name == "count_nonzero" else x
    x = net.convert(x, result.dtype)
    folded = _fold(net, fold, x, axes, staging)
    if op.name in ("mean", "var", "std"):
        folded = net.apply("divide", folded, count)
    if op.name in ("var", "std"):
        deviations = net.apply("subtract", x, folded)
        squares = _fold(net, fold, net.apply("multiply", deviations, deviations), axes, staging)
        folded = net.apply("divide", squares, max(count - op.attributes["correction"], 0))
    return net.reshape(net.apply("sqrt", folded) if op.name == "std" else folded, result.shape)


def _fold(net: Network, name: str, x: Ref, axes: tuple[int, ...], staging: Staging | None) -> Ref:
    """Keeps the folded axes, with size 1."""
    axes = tuple(each for each in axes if x.shape[each] > 1)
    if not axes:
        return net.apply("add", x, 0) if name == "add" else x  # As NumPy's sum drops a -0.0.
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    piece = _piece(x, axes, staging) if staging else None
    if piece is None:
        return net.add(Kind.REDUCE, name, Spec(shape, x.dtype), [x], axes)

    first, *others = axes
    length = x.shape[first]
    wanted = piece // math.prod(x.shape[each] for each in others)
    if wanted <= 1:
        return _fold(net, name, _fold(net, name, x, tuple(others), staging), (first,), staging)
    near = sorted(
        range(max(wanted // 2, 2), min(2 * wanted, length)), key=lambda n: abs(n - wanted)
    )
    step = next((each for each in near if length % each == 0), wanted)
    cut = length - length % step
    pieces = (*x.shape[:first], cut // step, step, *x.shape[first + 1 :])
    whole = net.reshape(_part(x, first, slice(cut)), pieces)
    partial = _fold(net, name, whole, tuple(each + 1 for each in axes), None)
    folded = net.reshape(_fold(net, name, partial, (first,), staging), shape)
    if cut == length:
        return folded
    return net.apply(name, folded, _fold(net, name, _part(x, first, slice(cut, None)), axes, None))


def _piece(x: Ref, axes: tuple[int, ...], staging: Staging) -> int | None:
    """Returns how many elements a first stage should fold into each of its results, if any."""
    if x.size * x.dtype.itemsize <= staging.whole_bytes:
        return None
    count = math.prod(x.shape[each] for each in axes)
    strides = indices.strides_of(x.place, len(x.shape))
    nearest = min(range(len(strides)), key=lambda axis: abs(strides[axis]) or math.inf)
    if nearest in axes:
        piece = staging.piece if x.size // count < staging.rows else count
    else:
        row_bytes = min(abs(strides[each]) or 1 for each in axes) * x.dtype.itemsize
        piece = max(staging.depth, staging.column_bytes // row_bytes)
    return piece if count > 2 * piece else None


def _part(x: Ref, axis: int, chosen: slice) -> Ref:
    return x.sliced(tuple(chosen if each == axis else slice(None) for each in range(len(x.shape))))
