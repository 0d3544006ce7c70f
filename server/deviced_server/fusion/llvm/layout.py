"""Chooses how a CPU walks a loop nest: the axis along the vectors, tiles, and what to keep."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from deviced_server.fusion import indices
from deviced_server.fusion.analysis import MIN_TILE
from deviced_server.fusion.lowering import FOLD, LoopNest, Store

# A load of a stride up to this takes all that it spans, and drops the rest.
MAX_SHUFFLED_STRIDE = 4
LINE_BYTES = 64

_MAX_KEPT_BYTES = 256 << 10  # They are on the stack.
_WORTH_KEEPING = 6
_TILE_BYTES = 256
_WORTH_UNROLLING = 1 << 20
_LIGHT_WORK, _HEAVY_WORK = 24, 64
_FOLD_COST = 8
_LINE_COST = 4
# A shorter row is mostly ends, and a longer one may have to be shared among threads.
_REALIGNED_LINES = range(64, 4096)
_MOST_REALIGNED_WORK = 16  # With more, a row's ends cost what its lines save.


@dataclass(frozen=True)
class Target:
    vector_bytes: int
    # A result of this size is written past the caches.
    cache_bytes: int
    saturates_conversions: bool


class Tiling(NamedTuple):
    axis: int  # The one along which the tiled loads are contiguous.
    height: int
    length: int  # Along the vectors.
    loads: list[int]


class Layout:
    def __init__(self, nest: LoopNest, target: Target) -> None:
        self._nest = nest
        self._cache_bytes = target.cache_bytes
        self._widest = max(each.dtype.itemsize for each in nest.values)
        self.lanes = target.vector_bytes // self._widest
        self.tiling = self._tile()
        last = len(nest.sizes) - 1
        self.axis = (
            last if self.tiling else min(range(last, -1, -1), key=self._cost_along, default=-1)
        )
        self.is_along_rows = self.axis >= nest.outer
        self.width = self.lanes * self._vectors_at_a_time(target)
        self.kept = self._keep() if self.is_along_rows else {}
        # The elements in a cache line if rows are stored line by line, and else 0.
        self.line = self._realign()

    def pieces(self, size: int) -> list[tuple[int, int, int]]:
        """Cuts an axis into runs of vectors, and returns each one's start, width and count."""
        pieces, start = [], 0
        for width in (self.width, self.lanes, size % self.lanes):
            if width and (count := (size - start) // width):
                pieces.append((start, width, count))
                start += width * count
        return pieces

    def streams(self, store: Store, count: int) -> bool:
        """Says whether to write this many lanes past the caches, which saves reading them first."""
        size = self._size_of(store)
        is_in_lines = count % self.lanes == 0 and count * size % LINE_BYTES == 0
        is_aligned = bool(self.line) or self._starts_on_lines(store)
        return is_in_lines and is_aligned and self._is_long_and_dense(store)

    def _size_of(self, store: Store) -> int:
        return self._nest.values[store.value].dtype.itemsize

    def _is_long_and_dense(self, store: Store) -> bool:
        strides = store.access.strides
        stored = math.prod(n for n, stride in zip(self._nest.sizes, strides, strict=True) if stride)
        return stored * self._size_of(store) >= self._cache_bytes and strides[self.axis] == 1

    def _starts_on_lines(self, store: Store) -> bool:
        steps = [stride for axis, stride in enumerate(store.access.strides) if axis != self.axis]
        if self.tiling:  # The last tile starts this far from the end.
            steps.append(self._nest.sizes[self.axis])
        return all(each * self._size_of(store) % LINE_BYTES == 0 for each in steps)

    def _realign(self) -> int:
        """Only whole lines can be written past the caches, and a row may start within one."""
        nest = self._nest
        if self.tiling or not nest.sizes or (nest.passes and not self.is_along_rows):
            return 0
        stores = [each for each in nest.stores if not nest.passes or nest.is_inner(each)]
        if len({each.access[1:] for each in stores}) != 1:
            return 0
        narrowest = min(stores, key=self._size_of)
        if not self._is_long_and_dense(narrowest) or self._starts_on_lines(narrowest):
            return 0
        line = LINE_BYTES // self._size_of(narrowest)
        needed = nest.needed_for(
            (each.value for each in stores),
            lambda number: number in self.kept or not nest.axes[number] >> self.axis & 1,
        )
        is_light = sum(nest.values[each].cost for each in needed) <= _MOST_REALIGNED_WORK
        fits = self.width % line == 0 and nest.sizes[self.axis] // line in _REALIGNED_LINES
        return line if is_light and fits else 0

    def _vectors_at_a_time(self, target: Target) -> int:
        """Several hide their instructions' latency, and take longer to compile."""
        nest = self._nest
        strides = (abs(each.strides[self.axis]) for each in nest.accesses if each.strides)
        is_scattered = not self.tiling and max(strides, default=0) > MAX_SHUFFLED_STRIDE
        if nest.work * nest.points < _WORTH_UNROLLING or is_scattered:
            return 1
        # Light work waits for memory, and heavy work runs out of registers.
        return 4 if _LIGHT_WORK <= nest.work < _HEAVY_WORK or target.vector_bytes < 32 else 2

    def _cost_along(self, axis: int) -> float:
        """Estimates the instructions for each point of the nest."""
        nest, size = self._nest, self._nest.sizes[axis]
        row = math.prod(nest.sizes[nest.outer :])
        in_vectors = in_scalars = 0.0
        for number, value in enumerate(nest.values):
            share = 1 if nest.axes[number] >> nest.outer or value.op == FOLD else 1 / row
            if value.op == FOLD and axis >= nest.outer:
                in_vectors, in_scalars = in_vectors + 1, in_scalars + _FOLD_COST
            elif nest.axes[number] >> axis & 1:
                in_vectors += share * value.cost
            elif nest.axes[number]:
                in_scalars += share * value.cost
        for access in nest.accesses:
            share = 1 if any(access.strides[nest.outer :]) else 1 / row
            stride = abs(access.strides[axis])
            # Far strides also miss the caches.
            in_vectors += share * (2 * self.lanes if stride > MAX_SHUFFLED_STRIDE else 2 * stride)
        return (in_vectors * math.ceil(size / self.lanes) + in_scalars + _LINE_COST) / size

    def _tile(self) -> Tiling | None:
        if self._nest.crossing is None:
            return None
        (axis, loads), most = self._nest.crossing, _TILE_BYTES // max(self._widest, 4)
        height, length = (_tile_size(self._nest.sizes[each], most) for each in (axis, -1))
        return Tiling(axis, height, length, loads)

    def _keep(self) -> dict[int, int]:
        """Returns the values that are cheaper to keep for a later pass, each with its own pass."""
        nest, row = self._nest, math.prod(self._nest.sizes[self._nest.outer :])
        stored = [each.value for each in nest.stores if nest.is_inner(each)]
        operands = [[nest.values[fold].operands[0] for fold in folds] for folds in nest.passes]
        first_pass: dict[int, int] = {}
        kept: dict[int, int] = {}
        for number, wanted in enumerate([*operands, stored]):
            seen = set()
            while wanted:
                if (each := wanted.pop()) in seen or not nest.axes[each] >> nest.outer:
                    continue
                seen.add(each)
                earlier = first_pass.setdefault(each, number)
                has_room = (len(kept) + 1) * row * self._widest <= _MAX_KEPT_BYTES
                if earlier < number and has_room and self._cost_of([each]) >= _WORTH_KEEPING:
                    kept[each] = earlier
                elif each not in kept:
                    wanted.extend(nest.values[each].operands)
        return kept

    def _cost_of(self, wanted: Iterable[int]) -> float:
        nest = self._nest
        inner = indices.bits(range(nest.outer, len(nest.sizes)))
        needed = nest.needed_for(wanted, lambda number: not nest.axes[number] & inner)
        return sum(nest.values[each].cost for each in needed)


def _tile_size(size: int, most: int) -> int:
    """The last tile overlaps the one before it, so a short axis takes small tiles."""
    tile = most
    while tile > MIN_TILE and size < 4 * tile and size % tile:
        tile //= 2
    return tile
