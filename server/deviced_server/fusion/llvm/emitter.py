"""Writes a loop nest as one function, which any number of threads may run together.

Its argument is an array of 64-bit words: the kernel's arrays, and then a counter that starts at 0.
The nest is cut into *units*, each a row, a run of vectors or a tile. A thread takes the next few
units by adding to the counter, so one that starts late or runs slowly just takes fewer.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from deviced_server.fusion import indices
from deviced_server.fusion.llvm import folds, memory, operations
from deviced_server.fusion.llvm.code import INDEX, METADATA, Code, Lanes
from deviced_server.fusion.llvm.layout import Layout, Target, Tiling
from deviced_server.fusion.lowering import FOLD, IMMEDIATE, LOAD, Access, LoopNest, Store

_POINTS_PER_TASK = 1 << 16
_WORK_PER_TASK = 1 << 20


def kernel_name(number: int) -> str:
    return f"kernel{number}"


def emit(nests: Sequence[LoopNest], target: Target) -> str:
    """Returns a module with one function for each nest."""
    codes = [_Emitter(each, target).write() for each in nests]
    functions = [code.function(kernel_name(n), "ptr %words") for n, code in enumerate(codes)]
    declarations = sorted(set().union(*(each.declarations for each in codes)))
    return "\n".join([*functions, *declarations, METADATA])


@dataclass(frozen=True)
class _Scope:
    """A place within the loops."""

    counters: dict[int, Lanes] = field(default_factory=dict)  # By axis.
    values: dict[int, Lanes] = field(default_factory=dict)
    count: int = 1  # How many lanes hold elements. The rest of a vector is padding.
    # For the values that are in buffers: the buffer, and its stride along each axis.
    buffered: dict[int, tuple[str, tuple[int, ...]]] = field(default_factory=dict)

    def at(self, axis: int, counter: Lanes, count: int | None = None) -> "_Scope":
        counters = {**self.counters, axis: counter}
        return _Scope(counters, self.values.copy(), count or self.count, self.buffered)


class _Emitter:
    def __init__(self, nest: LoopNest, target: Target) -> None:
        self._nest, self._target = nest, target
        self._layout = layout = Layout(nest, target)
        self._code = code = Code()
        count = nest.stores[-1].access.array + 1
        *words, self._counter = (code.address("%words", INDEX, n) for n in range(count + 1))
        self._arrays = [code.register(f"load ptr, ptr {each}") for each in words]
        self._inner = sorted(range(nest.outer, len(nest.sizes)), key=layout.axis.__eq__)
        self._stored = [each.value for each in nest.stores]
        self._task_points = min(_POINTS_PER_TASK, int(_WORK_PER_TASK / nest.work))

    def write(self) -> Code:
        nest, layout, code = self._nest, self._layout, self._code
        self._hoist(top := _Scope(), self._stored)
        # For each outer axis, the elements in one unit.
        spans = [1] * nest.outer
        body: Callable[[_Scope], None] = self._point
        if layout.tiling:
            spans[layout.tiling.axis], spans[layout.axis] = layout.tiling[1:3]
            body = partial(self._tile, layout.tiling)
        elif layout.line and not nest.passes:
            spans[layout.axis], body = nest.sizes[layout.axis], self._whole_row
        elif nest.sizes and not layout.is_along_rows:
            vectors = self._task_points // math.prod(nest.sizes[nest.outer :]) // layout.width
            spans[layout.axis] = min(max(vectors, 1) * layout.width, nest.sizes[layout.axis])
            body = partial(self._run_of_vectors, spans[layout.axis])
        counts = [-(-size // span) for size, span in zip(nest.sizes, spans, strict=False)]
        units = math.prod(counts)
        per_task = max(self._task_points * units // nest.points, 1)

        def unit(number: Lanes) -> None:
            scope = top
            for axis in reversed(range(nest.outer)):
                position = number % counts[axis] if axis else number
                scope, number = scope.at(axis, position * spans[axis]), number // counts[axis]
            body(scope)

        def task(go_on_if: Callable[[Lanes], None]) -> None:
            first = code.assign(
                f"atomicrmw add ptr {self._counter}, i64 {per_task} seq_cst", INDEX, 1
            )
            go_on_if(first < units)
            code.loop(first, (first + per_task).intrinsic("smin", units), unit)

        code.repeat(task)
        return code

    # Units

    def _run_of_vectors(self, span: int, scope: _Scope) -> None:
        axis, code = self._layout.axis, self._code
        size, begin = self._nest.sizes[axis], scope.counters.pop(axis)
        self._hoist(scope, self._stored)

        def vector(start: int, width: int, number: Lanes) -> None:
            self._point(scope.at(axis, number * width + start, width))

        for start, width, count in self._layout.pieces(size):
            body = partial(vector, start, width)
            if span == size:
                code.loop(0, count, body)
            elif start:
                code.when(begin + span >= size, partial(code.loop, 0, count, body))
            else:
                first, end = begin // width, ((begin + span) // width).intrinsic("smin", count)
                code.when(first < end, partial(code.loop, first, end, body))

    def _whole_row(self, scope: _Scope) -> None:
        del scope.counters[self._layout.axis]
        self._store_row(scope, list(self._nest.stores), [self._layout.axis])

    def _tile(self, tiling: Tiling, scope: _Scope) -> None:
        """Transposes some loads into buffers, so that the loop itself reads along rows."""
        nest, code, along = self._nest, self._code, self._layout.axis
        across, height, length, loads = tiling
        top = scope.counters.pop(across).intrinsic("smin", nest.sizes[across] - height)
        left = scope.counters.pop(along).intrinsic("smin", nest.sizes[along] - length)
        self._hoist(scope, self._stored)
        buffered = {}
        for number in loads:
            _, dtype, _, access = nest.values[number]
            # The buffer's rows are in the order of memory, which may be the reverse of the loop's.
            step = access.strides[across]
            first = top if step > 0 else top + (height - 1)
            source = self._address(scope.at(across, first).at(along, left), access, dtype)
            tile = memory.transposed(code, source, dtype, access.strides[along], height, length)
            strides = tuple(
                {across: step * length, along: 1}.get(x, 0) for x in range(len(nest.sizes))
            )
            buffered[number] = code.address(tile, dtype, -(first * (step * length) + left)), strides
        width = min(self._layout.width, length)

        def row(down: Lanes) -> None:
            line = replace(scope, buffered=buffered).at(across, top + down)
            self._hoist(line, self._stored)
            code.loop(
                0, length // width, lambda n: self._point(line.at(along, left + n * width, width))
            )

        code.loop(0, height, row)

    # Passes

    def _point(self, scope: _Scope) -> None:
        """Does all the work of one outer point, or of a vector of them."""
        nest, layout, code = self._nest, self._layout, self._code
        inner_sizes = tuple(nest.sizes[axis] for axis in self._inner)
        steps = dict(zip(self._inner, indices.contiguous_strides(inner_sizes), strict=True))
        strides = tuple(steps.get(axis, 0) for axis in range(len(nest.sizes)))
        row = math.prod(inner_sizes)
        for depth, numbers in enumerate(nest.passes):
            keeping = {
                number: (code.buffer(nest.values[number].dtype, row), strides)
                for number, made_in in layout.kept.items()
                if made_in == depth
            }
            self._fold(scope, numbers, keeping, depth)
            scope = replace(scope, buffered={**scope.buffered, **keeping})
        if stores := [each for each in nest.stores if nest.is_inner(each)]:
            self._store_row(scope, stores, self._inner)
        self._store(scope, [each for each in nest.stores if not nest.is_inner(each)])

    def _fold(
        self,
        scope: _Scope,
        numbers: list[int],
        keeping: dict[int, tuple[str, tuple[int, ...]]],
        depth: int,
    ) -> None:
        nest, layout = self._nest, self._layout
        terms = [nest.values[each].operands[0] for each in numbers]
        folding = folds.Folding(self._code, [nest.values[each] for each in numbers])

        def over(axes: list[int], scope: _Scope) -> list[Lanes]:
            if not axes:
                values = self._evaluate(scope, [*terms, *keeping])
                for number, (buffer, strides) in keeping.items():
                    self._put(scope, buffer, Access(0, 0, strides), scope.values[number])
                self._prefetch(scope, depth)
                width = memory.padded(scope.count)
                widened = [each.widen(width) for each in values[: len(terms)]]
                return folding.masked(widened, scope.count) if layout.is_along_rows else widened
            axis, *rest = axes
            self._hoist(scope, terms)
            if axis != layout.axis:
                width = layout.lanes if layout.is_along_rows else memory.padded(scope.count)
                return folding.of(nest.sizes[axis], width, lambda n: over(rest, scope.at(axis, n)))

            def term(start: int, width: int, number: Lanes) -> list[Lanes]:
                return over(rest, scope.at(axis, number * width + start, width))

            return folding.joined(
                folding.resized(
                    folding.of(count, memory.padded(width), partial(term, start, width)),
                    layout.lanes,
                )
                for start, width, count in layout.pieces(nest.sizes[axis])
            )

        totals = over(self._inner, scope)
        totals = folding.resized(totals, 1) if layout.is_along_rows else totals
        scope.values.update(zip(numbers, totals, strict=True))

    def _store_row(self, scope: _Scope, stores: list[Store], axes: list[int]) -> None:
        if not axes:
            self._store(scope, stores)
            self._prefetch(scope, len(self._nest.passes))
            return
        axis, *rest = axes
        self._hoist(scope, [each.value for each in stores])
        if axis == self._layout.axis and self._layout.line:
            self._store_by_lines(scope, stores)
            return
        size = self._nest.sizes[axis]

        def step(start: int, width: int | None, number: Lanes) -> None:
            self._store_row(scope.at(axis, number * (width or 1) + start, width), stores, rest)

        pieces = self._layout.pieces(size) if axis == self._layout.axis else [(0, None, size)]
        for start, width, count in pieces:
            self._code.loop(0, count, partial(step, start, width))

    def _store_by_lines(self, scope: _Scope, stores: list[Store]) -> None:
        """Stores a row's whole cache lines in vectors, and its two ends an element at a time."""
        code, axis = self._code, self._layout.axis
        line, width, size = self._layout.line, self._layout.width, self._nest.sizes[axis]
        _, offset, strides = stores[0].access
        place = sum((n * strides[a] for a, n in scope.counters.items()), code.constant(offset))
        first = -place & (line - 1)
        lines = (size - first) // line
        end = first + lines * line

        def element(position: Lanes) -> None:
            self._store(scope.at(axis, position, 1), stores)

        def vector(count: int, number: Lanes) -> None:
            self._store_row(scope.at(axis, first + number * count, count), stores, [])

        wide = (size - 2 * line) // width  # This leaves a line, as a loop runs at least once.
        code.when(first > 0, partial(code.loop, 0, first, element))
        code.loop(0, wide, partial(vector, width))
        code.loop(wide * width // line, lines, partial(vector, line))
        code.when(end < size, partial(code.loop, end, size, element))

    def _prefetch(self, scope: _Scope, depth: int) -> None:
        """While the second pass works in the cache, what the later ones need is on its way."""
        nest, layout = self._nest, self._layout
        if depth != 1 or not nest.outer or not layout.is_along_rows or scope.count != layout.width:
            return
        wanted = [
            (number, access._replace(offset=access.offset + step))  # The next row.
            for number, access in nest.loads.items()
            if (step := access.strides[nest.outer - 1])
        ]
        if depth < len(nest.passes):
            wanted += [
                (x.value, x.access) for x in nest.stores if not layout.streams(x, scope.count)
            ]
        for number, access in wanted:
            if access.strides[layout.axis] == 1:
                dtype = nest.values[number].dtype
                memory.prefetch(
                    self._code, self._address(scope, access, dtype), scope.count * dtype.itemsize
                )

    # Values

    def _hoist(self, scope: _Scope, wanted: Iterable[int]) -> None:
        """Evaluates now whatever the loops that follow would not change."""
        nest, unbound = self._nest, ~indices.bits(scope.counters)
        known = max((nest.depths[each] for each in scope.values), default=0)
        needed = nest.needed_for(wanted, lambda x: x in scope.values or x in scope.buffered)
        self._evaluate(
            scope, [x for x in needed if not nest.axes[x] & unbound and nest.depths[x] <= known]
        )

    def _evaluate(self, scope: _Scope, wanted: Sequence[int]) -> list[Lanes]:
        return [self._value(scope, each) for each in wanted]

    def _value(self, scope: _Scope, number: int) -> Lanes:
        if number not in scope.values:
            op, dtype, operands, detail = self._nest.values[number]
            assert op != FOLD
            if number in scope.buffered:
                buffer, strides = scope.buffered[number]
                value = self._get(scope, buffer, Access(0, 0, strides), dtype)
            elif op == LOAD:
                value = self._get(scope, self._arrays[detail.array], detail, dtype)
            elif op == IMMEDIATE:
                value = self._code.constant(np.frombuffer(detail, dtype).item(), dtype)
            elif op == "convert":
                value = operations.convert(
                    self._value(scope, operands[0]), dtype, self._target.saturates_conversions
                )
            else:
                value = operations.apply(op, *self._evaluate(scope, operands))
            scope.values[number] = value
        return scope.values[number]

    # Memory

    def _store(self, scope: _Scope, stores: list[Store]) -> None:
        # All loads come first, as a result may be written over an input.
        values = self._evaluate(scope, [each.value for each in stores])
        for store, value in zip(stores, values, strict=True):
            streams = self._layout.streams(store, scope.count)
            self._put(scope, self._arrays[store.access.array], store.access, value, streams)

    def _get(self, scope: _Scope, base: str, access: Access, dtype: np.dtype[Any]) -> Lanes:
        address = self._address(scope, access, dtype, base)
        return memory.load(self._code, address, dtype, self._stride(access), scope.count)

    def _put(
        self, scope: _Scope, base: str, access: Access, value: Lanes, streams: bool = False
    ) -> None:
        address = self._address(scope, access, value.dtype, base)
        memory.store(address, value, self._stride(access), scope.count, streams)

    def _stride(self, access: Access) -> int:
        return access.strides[self._layout.axis] if access.strides else 0

    def _address(self, scope: _Scope, access: Access, dtype: np.dtype[Any], base: str = "") -> str:
        address = self._code.address(base or self._arrays[access.array], dtype, access.offset)
        for axis, counter in scope.counters.items():
            if stride := access.strides[axis]:
                address = self._code.address(
                    address, dtype, counter if stride == 1 else counter * stride
                )
        return address
