"""The graph that the planner works on: a few kinds of node, with views on the edges."""

import enum
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from deviced.common.ops import Operand
from deviced.common.spec import Shape, Spec
from deviced_server.fusion import indices
from deviced_server.fusion.indices import Affine, Index


class Kind(enum.Enum):
    PARAMETER = enum.auto()  # `detail` is its instruction's id.
    CONSTANT = enum.auto()  # `detail` is an array or a Python number.
    POSITIONS = enum.auto()  # Each element is its own index.
    FLAT = enum.auto()  # Its operand's memory as one axis. Nothing fuses across it.
    PICK = enum.auto()  # One of a library call's results; `detail` says which.
    ELEMENTWISE = enum.auto()  # One of `scalar_ops`, on operands of its own shape.
    REDUCE = enum.auto()  # Folds the axes in `detail` by a scalar op, down to size 1.
    LIBRARY = enum.auto()  # `detail` is an Op.
    # Worked out in Python before any kernel runs: an operator on numbers, or a number as an array.
    SCALAR = enum.auto()


GIVEN = (Kind.PARAMETER, Kind.CONSTANT, Kind.POSITIONS, Kind.SCALAR)  # No kernel makes them.


@dataclass(eq=False, slots=True, repr=False)
class Node:
    id: int  # Operands have lower ones.
    kind: Kind
    name: str
    type: Operand
    operands: "tuple[Ref, ...]"
    detail: Any
    # The instructions that it came from. There are several where equal ones were merged.
    origins: list[int]
    is_generated: bool = field(init=False)
    # One number, which a kernel holds in its code.
    is_immediate: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_generated = self.kind in (Kind.ELEMENTWISE, Kind.REDUCE)
        self.is_immediate = isinstance(self.detail, np.ndarray) and self.detail.size == 1

    def __repr__(self) -> str:
        return f"<Node {self.id} {self.name} of {[each.node.id for each in self.operands]}>"

    @property
    def spec(self) -> Spec:
        assert type(self.type) is Spec
        return self.type

    @property
    def origin(self) -> int:
        return self.origins[0]


class Ref(NamedTuple):
    """A node as one of its users sees it."""

    node: Node
    shape: Shape
    view: Index | None = None  # From this shape's axes to the node's, unless they are the same.
    via: tuple[int, ...] = ()  # The instructions that made the view.

    @classmethod
    def to(cls, node: Node) -> "Ref":
        return cls(node, node.type.shape if type(node.type) is Spec else ())

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.spec.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_number(self) -> bool:
        return type(self.node.type) is not Spec

    @property
    def place(self) -> Affine:
        """Where each element is in the node's memory."""
        view = indices.identity(self.shape) if self.view is None else self.view
        return indices.flatten(view, self.node.spec.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.place[1] == indices.flatten(indices.identity(self.shape), self.shape)[1]

    def viewed(self, shape: Shape, view: Index) -> "Ref":
        whole = view if self.view is None else indices.compose(self.view, view)
        is_plain = shape == self.node.spec.shape and whole == indices.identity(shape)
        return Ref(self.node, shape, None if is_plain else whole, self.via)

    def broadcast(self, shape: Shape) -> "Ref":
        if shape == self.shape:
            return self
        extra = len(shape) - len(self.shape)
        view = tuple(indices.counter(extra + axis, n) for axis, n in enumerate(self.shape))
        return self.viewed(shape, view)

    def permuted(self, axes: tuple[int, ...]) -> "Ref":
        view = tuple(indices.counter(axes.index(axis), n) for axis, n in enumerate(self.shape))
        return self.viewed(tuple(self.shape[axis] for axis in axes), view)

    def sliced(self, key: tuple[int | slice | None, ...]) -> "Ref":
        """The key has an item for every axis."""
        shape: list[int] = []
        view: list[Affine] = []
        for item in key:
            picked = range(1) if item is None else range(self.shape[len(view)])[item]
            if isinstance(picked, int):
                view.append((picked, ()))
                continue
            if item is not None:
                view.append(indices.counter(len(shape), len(picked), picked.start, picked.step))
            shape.append(len(picked))
        return self.viewed(tuple(shape), tuple(view))


def memory_of(node: Node) -> Node:
    """Returns the node that owns this one's memory."""
    while node.kind is Kind.FLAT:
        node = node.operands[0].node
    return node
