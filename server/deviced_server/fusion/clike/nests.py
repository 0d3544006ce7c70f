"""Writes a loop nest as a kernel in which neighbouring threads touch neighbouring elements."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from deviced_server.fusion import scalar_ops
from deviced_server.fusion.clike import expressions
from deviced_server.fusion.clike.expressions import literal, loaded, type_of
from deviced_server.fusion.clike.source import THREADS, KernelSource, Writer, blocks_for, offset
from deviced_server.fusion.lowering import FOLD, IMMEDIATE, LOAD, POSITION, Access, LoopNest, Store

_PACK_BYTES, _MOST_IN_A_PACK = 16, 4
_TILE, _MOST_TILES = 32, 3  # OpenCL promises only 32 KiB of shared memory.
_TERMS_PER_THREAD = 4  # In packs: a row gets more threads only once each has this many.
_PLAIN_TERMS = 16  # A thread that adds more compensates its sum.
_FAN_IN = 16
_SHARED_AT_ONCE = 2  # Folds of each type. All types together then fit in 32 KiB.


def emit(nest: LoopNest, *, is_aligned: bool = True) -> KernelSource:
    """`is_aligned` says that each argument starts on a multiple of 16 bytes."""
    return _Emitter(nest, is_aligned).write()


class _Emitter:
    def __init__(self, nest: LoopNest, is_aligned: bool) -> None:
        self._nest = nest
        self._is_aligned = is_aligned
        self._parts_in_use: set[str] = set()
        self._names = [f"i{axis}" for axis in range(len(nest.sizes))]
        places = (x.detail for x in nest.values if x.op in (LOAD, POSITION))
        reach = (
            abs(x.offset)
            + sum(abs(n) * size for n, size in zip(x.strides, nest.sizes, strict=True))
            for x in (*places, *nest.accesses)
        )
        self._out = Writer(max(nest.points * (THREADS if nest.passes else 1), *reach))

    def write(self) -> KernelSource:
        nest = self._nest
        if nest.passes:
            blocks = self._reduction()
        elif nest.crossing:
            blocks = self._tiles(*nest.crossing)
        else:
            blocks = self._loop()
        dtypes = {access.array: nest.values[n].dtype for n, access in nest.loads.items()}
        dtypes |= {access.array: nest.values[n].dtype for access, n in nest.stores}
        return self._out.finish([dtypes[n] for n in sorted(dtypes)], blocks, nest.scalars)

    # The three shapes of kernel. Each returns its number of blocks.

    def _loop(self) -> int:
        nest, out = self._nest, self._out
        pack = self._pack_size()
        out.share_out("point", nest.points, pack)
        self._each_in_pack("point", 0, pack, set(), [], nest.stores)
        return blocks_for(nest.points // pack)

    def _tiles(self, across: int, loads: list[int]) -> int:
        """A tile is read along one axis and written along the other, through shared memory."""
        nest, out, names = self._nest, self._out, self._names
        along, loads = len(nest.sizes) - 1, loads[:_MOST_TILES]
        counts = [
            -(-n // _TILE) if axis in (across, along) else n for axis, n in enumerate(nest.sizes)
        ]
        for number in loads:  # The spare column keeps a column's elements in different banks.
            out.line(
                f"SHARED {type_of(nest.values[number].dtype)} tile{number}[{_TILE}][{_TILE + 1}];"
            )
        tiles = [f"t{axis}" if axis in (across, along) else name for axis, name in enumerate(names)]
        out.unravel("(index)BLOCK", counts, tiles)
        for fast, slow in ((across, along), (along, across)):
            with out.block(f"for (int y = THREAD / {_TILE}; y < {_TILE}; y += {THREADS // _TILE})"):
                out.line(f"const int x = THREAD % {_TILE};")
                out.line(
                    f"const index i{fast} = t{fast} * {_TILE} + x, i{slow} = t{slow} * {_TILE} + y;"
                )
                with out.block(
                    f"if (i{fast} < {nest.sizes[fast]} && i{slow} < {nest.sizes[slow]})"
                ):
                    if fast == across:
                        out.line(
                            *(f"tile{n}[y][x] = {self._element(nest.loads[n])};" for n in loads)
                        )
                    else:
                        self._store(nest.stores, set(), {n: f"tile{n}[x][y]" for n in loads})
            if fast == across:
                out.line("BARRIER;")
        return math.prod(counts)

    def _reduction(self) -> int:
        """A team of threads takes each outer point. Along columns, a team is one thread."""
        nest, out = self._nest, self._out
        length = math.prod(nest.sizes[nest.outer :])
        rows = nest.points // length
        pack = self._pack_size() if self._is_along_rows() else 1
        team = 1
        if self._is_along_rows() or rows < THREADS:
            team = min(1 << (max(length // pack // _TERMS_PER_THREAD, 1) - 1).bit_length(), THREADS)
        if team > 1:
            rounds = (each for numbers in nest.passes for each in self._rounds(numbers))
            kinds = {part: nest.values[n].dtype for each in rounds for n, part in each.items()}
            out.line(*(f"SHARED {type_of(x)} {part}[{THREADS}];" for part, x in kinds.items()))
        out.line(f"const index wanted = (index)BLOCK * {THREADS // team} + THREAD / {team};")
        out.line(f"const int member = THREAD % {team};")
        # Spare teams repeat the last row, as every thread must reach every barrier.
        out.line(f"const index row = wanted < {rows} ? wanted : {rows - 1};")
        out.unravel("row", nest.sizes[: nest.outer], self._names[: nest.outer])
        each_pack = f"for (index k = member * {pack}; k < {length}; k += {team * pack})"
        known: set[int] = set()
        for numbers in nest.passes:
            terms = [nest.values[each].operands[0] for each in numbers]
            self._hoist(terms, known)
            steps = [self._start_fold(each, length // team > _PLAIN_TERMS) for each in numbers]
            with out.block(each_pack):
                self._each_in_pack("k", nest.outer, pack, known, terms, (), steps)
            for parts in self._rounds(numbers) if team > 1 else ():
                self._share(parts, team)
            known.update(numbers)
        self._hoist([each.value for each in nest.stores], known)
        outer_stores = [each for each in nest.stores if not nest.is_inner(each)]
        if outer_stores and team > 1:
            out.line("BARRIER;")  # They may be written over what the others have just read.
        with out.block(f"if (wanted < {rows})"):
            if inner_stores := [each for each in nest.stores if nest.is_inner(each)]:
                with out.block(each_pack):
                    self._each_in_pack("k", nest.outer, pack, known, [], inner_stores)
            with out.block("if (member == 0)"):
                self._store(outer_stores, known)
        return -(-rows // (THREADS // team))

    # Folds

    def _start_fold(self, number: int, is_long: bool) -> str:
        """Declares the total, and returns the statement that takes a term into it."""
        _, dtype, (term,), name = self._nest.values[number]
        total, kind = f"v{number}", type_of(dtype)
        self._out.line(f"{kind} {total} = {literal(scalar_ops.neutral(name, dtype), dtype)};")
        if not (is_long and name == "add" and dtype.kind == "f"):
            return f"{total} = {expressions.apply(name, dtype, f'v{term}', total)};"
        self._out.line(f"{kind} lost{number} = 0;")  # Kahan's summation.
        return (
            f"{{ {kind} y = v{term} + lost{number}, t = {total} + y; "
            f"lost{number} = isfinite(t) ? y - (t - {total}) : 0; {total} = t; }}"
        )

    def _rounds(self, numbers: list[int]) -> list[dict[int, str]]:
        """Gives each fold one of a few shared arrays, and a round in which it has that alone."""
        rounds: dict[int, dict[int, str]] = defaultdict(dict)
        counts = Counter[str]()
        for number in numbers:
            kind = self._nest.values[number].dtype.name
            turn, place = divmod(counts[kind], _SHARED_AT_ONCE)
            rounds[turn][number] = f"{kind}_parts{place}"
            counts[kind] += 1
        return list(rounds.values())

    def _share(self, parts: dict[int, str], team: int) -> None:
        """Gives each thread its team's totals, in at most two steps."""
        out = self._out
        if not self._parts_in_use.isdisjoint(parts.values()):
            out.line("BARRIER;")
        self._parts_in_use = set(parts.values())
        out.line(*(f"{part}[THREAD] = v{n};" for n, part in parts.items()), "BARRIER;")
        if team > _FAN_IN:
            with out.block(f"if (member < {_FAN_IN})"):
                for n, part in parts.items():
                    self._fold(n, [f"{part}[THREAD + {x}]" for x in range(0, team, _FAN_IN)])
                    out.line(f"{part}[THREAD] = v{n};")
            out.line("BARRIER;")
        for n, part in parts.items():
            self._fold(n, [f"{part}[THREAD - member + {x}]" for x in range(min(team, _FAN_IN))])

    def _fold(self, number: int, places: list[str]) -> None:
        _, dtype, _, name = self._nest.values[number]
        with self._out.block():
            parts = ", ".join(f"p{n} = {each}" for n, each in enumerate(places))
            self._out.line(f"{type_of(dtype)} {parts};")
            count = len(places)
            while count := count // 2:  # In pairs, which keeps a sum accurate.
                self._out.line(
                    *(
                        f"p{n} = {expressions.apply(name, dtype, f'p{n}', f'p{n + count}')};"
                        for n in range(count)
                    )
                )
            self._out.line(f"v{number} = p0;")

    # Packs of neighbouring elements, which one instruction loads or stores

    def _is_along_rows(self) -> bool:
        nest = self._nest
        strides = [x.strides for x in nest.loads.values() if any(x.strides[nest.outer :])]
        return not nest.outer or not any(abs(x[nest.outer - 1]) == 1 < abs(x[-1]) for x in strides)

    def _pack_size(self) -> int:
        nest = self._nest
        size = min(_PACK_BYTES // max(each.dtype.itemsize for each in nest.values), _MOST_IN_A_PACK)
        fits = self._is_aligned and nest.sizes and nest.sizes[-1] % size == 0
        return size if fits and any(self._packs(each, size) for each in nest.accesses) else 1

    @staticmethod
    def _packs(access: Access, size: int) -> bool:
        steps = (access.offset, *access.strides[:-1])
        return size > 1 and access.strides[-1] == 1 and all(each % size == 0 for each in steps)

    def _each_in_pack(
        self,
        flat: str,
        first_axis: int,
        size: int,
        known: set[int],
        terms: list[int],
        stores: Sequence[Store],
        steps: Iterable[str] = (),
    ) -> None:
        """Evaluates the terms and takes the steps, or makes the stores, from `flat` on."""
        nest, out, names = self._nest, self._out, self._names
        if size == 1:
            out.unravel(flat, nest.sizes[first_axis:], names[first_axis:])
            self._evaluate(terms, known := set(known))
            out.line(*steps)
            self._store(stores, known)
            return
        starts = [*names[:-1], "start"]
        out.unravel(flat, nest.sizes[first_axis:], starts[first_axis:])
        wanted = [*terms, *(each.value for each in stores)]
        needed = nest.needed_for(wanted, known.__contains__)
        packed = [n for n in needed if n in nest.loads and self._packs(nest.loads[n], size)]
        for dtype in dict.fromkeys(nest.values[n].dtype for n in (*packed, *wanted)):
            kind = f"ALIGNED({size * dtype.itemsize}) {{ {type_of(dtype)} at[{size}]; }}"
            out.line(f"typedef struct {kind} {dtype.name}_pack;")

        def pack_at(access: Access, number: int) -> str:
            return (
                f"*(GLOBAL {nest.values[number].dtype.name}_pack*)&{self._element(access, starts)}"
            )

        def each_lane(body: Callable[[], None]) -> None:
            out.line("#pragma unroll")
            with out.block(f"for (int lane = 0; lane < {size}; lane++)"):
                out.line(f"const index {names[-1]} = start + lane;")
                body()

        def compute() -> None:
            self._evaluate(wanted, set(known), {n: f"in{n}.at[lane]" for n in packed})
            out.line(*steps, *(f"out{x.access.array}.at[lane] = v{x.value};" for x in stores))

        out.line(
            *(
                f"const {nest.values[n].dtype.name}_pack in{n} = {pack_at(nest.loads[n], n)};"
                for n in packed
            )
        )
        out.line(*(f"{nest.values[n].dtype.name}_pack out{access.array};" for access, n in stores))
        each_lane(compute)
        for access, number in stores:
            if self._packs(access, size):
                out.line(f"{pack_at(access, number)} = out{access.array};")
            else:
                scatter = f"{self._element(access)} = out{access.array}.at[lane];"
                each_lane(lambda: out.line(scatter))  # noqa: B023

    # Values

    def _hoist(self, wanted: list[int], known: set[int]) -> None:
        needed = self._nest.needed_for(wanted, known.__contains__)
        self._evaluate([n for n in needed if not self._nest.axes[n] >> self._nest.outer], known)

    def _store(
        self, stores: Sequence[Store], known: set[int], staged: dict[int, str] | None = None
    ) -> None:
        # All loads come first, as a result may be written over an input.
        self._evaluate([each.value for each in stores], known, staged)
        self._out.line(*(f"{self._element(access)} = v{number};" for access, number in stores))

    def _evaluate(
        self, wanted: list[int], known: set[int], staged: dict[int, str] | None = None
    ) -> None:
        """`staged` gives the loads that have been made already."""
        values = self._nest.values
        for number in self._nest.needed_for(wanted, known.__contains__):
            op, dtype, operands, detail = values[number]
            assert op != FOLD
            if op == LOAD:
                text = loaded((staged or {}).get(number) or self._element(detail), dtype)
            elif op == POSITION:
                text = offset(detail.offset, detail.strides, self._names)
            elif op == IMMEDIATE:
                text = literal(np.frombuffer(detail, dtype)[0], dtype)
            elif op == "convert":
                text = expressions.convert(f"v{operands[0]}", values[operands[0]].dtype, dtype)
            else:
                text = expressions.apply(
                    op, values[operands[-1]].dtype, *(f"v{n}" for n in operands)
                )
            self._out.line(f"const {type_of(dtype)} v{number} = {text};")
            known.add(number)

    def _element(self, access: Access, names: Sequence[str] = ()) -> str:
        if access.array in self._nest.scalars:
            return f"a{access.array}"
        return f"a{access.array}[{offset(access.offset, access.strides, names or self._names)}]"
