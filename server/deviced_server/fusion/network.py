"""Makes nodes, and makes each only once: equal subexpressions merge as they are added."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from deviced.common.ops import Operand
from deviced.common.ops.op import op_for
from deviced.common.spec import Shape, Spec
from deviced_server.fusion import indices, scalar_ops
from deviced_server.fusion.nodes import Kind, Node, Ref
from deviced_server.fusion.numbers import TYPINGS

BOOL = np.dtype(bool)
_SINGLE = np.dtype(np.float32)


class NeedsLibrary(Exception):
    """Generated code cannot give NumPy's result for this instruction."""


class Network:
    def __init__(self, is_for_accelerator: bool) -> None:
        self.is_for_accelerator = is_for_accelerator
        self.origin = 0  # The instruction that is being added.
        self._nodes: dict[Hashable, Node] = {}

    def add(
        self,
        kind: Kind,
        name: str,
        result: Operand,
        operands: Sequence[Ref] = (),
        detail: Any = None,
        detail_key: Hashable = None,
    ) -> Ref:
        key = (kind, name, result, detail_key or detail, *[each[:3] for each in operands])
        if (node := self._nodes.get(key)) is None:
            node = Node(
                len(self._nodes), kind, name, result, tuple(operands), detail, [self.origin]
            )
            self._nodes[key] = node
        elif node.origins[-1] != self.origin:
            node.origins.append(self.origin)
        return Ref.to(node)

    def constant(self, array: np.ndarray[Any, Any]) -> Ref:
        spec = Spec(array.shape, array.dtype)
        return self.add(Kind.CONSTANT, "constant", spec, (), array, (array.tobytes(),))

    def apply(self, name: str, *operands: Ref | float) -> Ref:
        """Applies a scalar op, with broadcasting. A Python number takes the type beside it."""
        dtype = next(each.dtype for each in operands[::-1] if isinstance(each, Ref))
        if not self.has(name, dtype):
            raise NeedsLibrary
        with np.errstate(over="ignore"):
            refs = [
                x if isinstance(x, Ref) else self.constant(np.array(x, dtype)) for x in operands
            ]
        shape = _common_shape([each.shape for each in refs])
        is_test = name in scalar_ops.COMPARISONS or name == "signbit"
        result = Spec(shape, BOOL if is_test else dtype)
        return self.add(Kind.ELEMENTWISE, name, result, [each.broadcast(shape) for each in refs])

    def has(self, name: str, dtype: np.dtype[Any]) -> bool:
        return scalar_ops.exists(name, dtype, on_accelerator=self.is_for_accelerator)

    def positions(self, size: int) -> Ref:
        """Returns 0, 1, 2 and so on, which take no memory."""
        if not self.is_for_accelerator:
            raise NeedsLibrary
        return self.add(Kind.POSITIONS, "positions", Spec(size, np.int64))

    def working(self, x: Ref, dtype: np.dtype[Any], typing: str = "exact") -> Ref:
        """Converts to a type, and on to the one in which that is computed."""
        x = self.convert(x, dtype, typing)
        return self.convert(x, _SINGLE) if scalar_ops.is_half(dtype) else x

    def convert(self, x: Ref, dtype: np.dtype[Any], typing: str = "exact") -> Ref:
        """`typing` says how a Python integer takes the type."""
        if not self.has("convert", dtype):
            raise NeedsLibrary
        if x.is_number:
            is_special = typing == "cast" or x.node.type is int
            return self._type_number(x, dtype, typing if is_special else "exact")
        if x.dtype == dtype:
            return x
        # What NumPy gives for a float outside these two depends on the array's length.
        is_erratic = x.dtype.kind == "f" and dtype.kind == "u" and dtype.itemsize >= 4
        if not self.has("convert", x.dtype) or (is_erratic and not self.is_for_accelerator):
            raise NeedsLibrary
        if x.node.is_immediate:
            with np.errstate(all="ignore"):
                return x._replace(node=self.constant(x.node.detail.astype(dtype)).node)
        return self.add(Kind.ELEMENTWISE, "convert", Spec(x.shape, dtype), [x])

    def copy(self, x: Ref) -> Ref:
        """Returns a contiguous array of the same values."""
        spec = Spec(x.shape, x.dtype)
        if x.size and self.has("convert", x.dtype):
            return self.add(Kind.ELEMENTWISE, "convert", spec, [x])
        copy = op_for("astype", [spec], {"dtype": spec.dtype.name})
        return self.add(Kind.LIBRARY, "astype", spec, [x], copy)

    def reshape(self, x: Ref, shape: Shape) -> Ref:
        if (view := indices.split(x.shape, shape)) is not None:
            return x.viewed(shape, view)
        if not x.place[1]:  # It is one element throughout.
            return x.viewed(shape, (indices.ZERO,) * len(x.shape))
        x = x if x.is_contiguous else self.copy(x)
        flat = self.add(Kind.FLAT, "flat", Spec(x.node.spec.size, x.dtype), [Ref.to(x.node)])
        place = (x.place[0], indices.flatten(indices.identity(shape), shape)[1])
        return flat._replace(via=x.via).viewed(shape, (place,))

    def _type_number(self, number: Ref, dtype: np.dtype[Any], typing: str) -> Ref:
        if number.node.type in (complex, type(None)):
            raise NeedsLibrary
        if number.node.kind is not Kind.CONSTANT:
            return self.add(Kind.SCALAR, typing, Spec((), dtype), [number])
        try:
            with np.errstate(all="ignore"):
                return self.constant(TYPINGS[typing](number.node.detail, dtype))
        except (OverflowError, TypeError, ValueError):  # The library will say so.
            raise NeedsLibrary from None


def _common_shape(shapes: list[Shape]) -> Shape:
    distinct = set(shapes) - {()}
    return np.broadcast_shapes(*distinct) if len(distinct) > 1 else max(shapes, key=len)
