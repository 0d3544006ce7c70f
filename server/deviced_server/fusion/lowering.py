"""Lowers an analysed group to a loop nest. It says what to compute, and not how a target should."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from deviced_server.fusion import indices, scalar_ops
from deviced_server.fusion.analysis import MIN_TILE, Analysis
from deviced_server.fusion.indices import Affine, Index
from deviced_server.fusion.nodes import Kind, Node

LOAD, POSITION, IMMEDIATE, FOLD = "load", "position", "immediate", "fold"

_NO_ARRAY = -1
_MAX_TILED_LOADS = 4


class Access(NamedTuple):
    """An element of the kernel's argument `array`, at `offset` plus a stride for each axis."""

    array: int
    offset: int
    strides: tuple[int, ...]


class Value(NamedTuple):
    # A scalar op, or one that has a detail. LOAD reads at an Access, and POSITION is its offset;
    # IMMEDIATE has a number's bytes, and FOLD a scalar op.
    op: str
    dtype: np.dtype[Any]
    operands: tuple[int, ...] = ()
    detail: Any = None

    @property
    def cost(self) -> float:
        if self.op in (LOAD, POSITION, IMMEDIATE, FOLD):
            return float(self.op != IMMEDIATE)
        return scalar_ops.cost(self.op, self.dtype)


class Store(NamedTuple):
    access: Access
    value: int


@dataclass(frozen=True)
class LoopNest:
    """Equal nests are the same code. Folds run over the axes from `outer` on."""

    sizes: tuple[int, ...]
    outer: int
    values: tuple[Value, ...]  # Operands first.
    stores: tuple[Store, ...]
    # The arguments that are one number each, which is worked out on the host.
    scalars: frozenset[int] = frozenset()

    @property
    def points(self) -> int:
        return math.prod(self.sizes)

    @functools.cached_property
    def axes(self) -> list[int]:
        """For each value, the axes on which it depends, a bit for each."""
        axes: list[int] = []
        for value in self.values:
            if value.op in (LOAD, POSITION):
                axes.append(indices.bits(a for a, step in enumerate(value.detail.strides) if step))
            elif value.op == FOLD:
                axes.append(indices.bits(range(self.outer)))
            else:
                axes.append(functools.reduce(int.__or__, (axes[x] for x in value.operands), 0))
        return axes

    @functools.cached_property
    def depths(self) -> list[int]:
        """For each value, how many passes over the inner axes must end before it is known."""
        depths: list[int] = []
        for value in self.values:
            depths.append(max((depths[x] for x in value.operands), default=0) + (value.op == FOLD))
        return depths

    @functools.cached_property
    def passes(self) -> list[list[int]]:
        """The folds that each pass computes together."""
        folds = [number for number, value in enumerate(self.values) if value.op == FOLD]
        return [
            [each for each in folds if self.depths[each] == depth + 1]
            for depth in range(max(self.depths))
        ]

    @functools.cached_property
    def loads(self) -> dict[int, Access]:
        return {n: value.detail for n, value in enumerate(self.values) if value.op == LOAD}

    @functools.cached_property
    def accesses(self) -> list[Access]:
        return [*self.loads.values(), *(each.access for each in self.stores)]

    @functools.cached_property
    def work(self) -> float:
        """About how many instructions a point takes."""
        return sum(each.cost for each in self.values) + len(self.stores)

    @functools.cached_property
    def crossing(self) -> tuple[int, list[int]] | None:
        """For a transposition: another axis than the last, and the loads contiguous along it."""
        last = len(self.sizes) - 1
        if self.passes or last < 1 or self.sizes[last] < MIN_TILE:
            return None
        far = {n: x.strides for n, x in self.loads.items() if abs(x.strides[last]) >= MIN_TILE}
        for axis in range(last):
            loads = [number for number, strides in far.items() if abs(strides[axis]) == 1]
            if loads and self.sizes[axis] >= MIN_TILE:
                return axis, loads[:_MAX_TILED_LOADS]
        return None

    def needed_for(self, wanted: Iterable[int], is_given: Callable[[int], bool]) -> list[int]:
        """Returns the values to compute on the way to those wanted, operands first."""
        needed, unvisited = set(), list(wanted)
        while unvisited:
            if (number := unvisited.pop()) not in needed and not is_given(number):
                needed.add(number)
                unvisited.extend(self.values[number].operands)
        return sorted(needed)

    def is_inner(self, store: Store) -> bool:
        return any(store.access.strides[self.outer :])


def lower(kernel: Analysis) -> tuple[LoopNest, list[Node]]:
    """Returns the nest, and its arguments: the arrays that it reads, and then its roots."""
    inputs: dict[Node, int] = {}
    numbers: dict[tuple[Node, Index], int] = {}
    values: dict[Value, int] = {}

    def value_of(node: Node, index: Index) -> int:
        if (node, index) not in numbers:
            dtype = node.spec.dtype
            if node in kernel.nodes:
                at = kernel.operand_index(node, index)
                operands = tuple(
                    [
                        value_of(x, at if v is None else indices.compose(v, at))
                        for x, _, v, _ in node.operands
                    ]
                )
                if node.kind is Kind.REDUCE:
                    value = Value(FOLD, dtype, operands, node.name)
                else:
                    value = Value(node.name, dtype, operands)
            elif node.is_immediate:
                value = Value(IMMEDIATE, dtype, (), node.detail.tobytes())
            elif node.kind is Kind.POSITIONS:
                value = Value(POSITION, dtype, (), (_NO_ARRAY, index[0]))
            else:
                place = indices.flatten(index, node.spec.shape)
                value = Value(LOAD, dtype, (), (inputs.setdefault(node, len(inputs)), place))
            numbers[node, index] = values.setdefault(value, len(values))
        return numbers[node, index]

    stored = [
        (value_of(root, index), indices.flatten(index, root.spec.shape))
        for root, index in kernel.roots.items()
    ]
    places = [value.detail[1] for value in values if value.op in (LOAD, POSITION)]
    places += [place for _, place in stored]
    outer = [axis for axis in range(len(kernel.sizes)) if axis not in kernel.inner]
    outer_runs, inner_runs = (_runs(axes, kernel, places) for axes in (outer, list(kernel.inner)))
    runs = outer_runs + inner_runs

    def access(array: int, place: Affine) -> Access:
        strides = dict(place[1])
        return Access(array, place[0], tuple(strides.get(run[-1], 0) for run in runs))

    nest = LoopNest(
        sizes=tuple(math.prod(kernel.sizes[axis] for axis in run) for run in runs),
        outer=len(outer_runs),
        values=tuple(
            x._replace(detail=access(*x.detail)) if x.op in (LOAD, POSITION) else x for x in values
        ),
        stores=tuple(
            Store(access(len(inputs) + n, place), value) for n, (value, place) in enumerate(stored)
        ),
        scalars=frozenset(n for node, n in inputs.items() if node.kind is Kind.SCALAR),
    )
    return nest, [*inputs, *kernel.roots]


def _runs(axes: list[int], kernel: Analysis, places: list[Affine]) -> list[list[int]]:
    """Groups the axes that every array steps through as if they were one."""
    strides = [dict(terms) for _, terms in places]
    runs: list[list[int]] = []
    for axis in axes:
        if (size := kernel.sizes[axis]) == 1:
            continue
        if runs and all(x.get(runs[-1][-1], 0) == x.get(axis, 0) * size for x in strides):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs
