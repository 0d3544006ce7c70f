"""Writes the loops that fold vectors together, with sums at least as accurate as pairwise ones."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

from deviced_server.fusion import scalar_ops
from deviced_server.fusion.llvm import operations
from deviced_server.fusion.llvm.code import Code, Lanes
from deviced_server.fusion.lowering import Value

# A lane adds this many terms plainly, as in NumPy. Then the block joins a compensated sum.
_BLOCK = 16

Totals = list[Lanes]  # One for each fold.


class Folding:
    """Several folds that share their loops."""

    def __init__(self, code: Code, folds: Sequence[Value]) -> None:
        self._code = code
        self._folds = folds
        self._neutrals = [scalar_ops.neutral(each.detail, each.dtype) for each in folds]
        self._rounds = [each.detail == "add" and each.dtype.kind == "f" for each in folds]

    def of(self, count: int, width: int, terms: Callable[[Lanes], Totals]) -> Totals:
        """Folds `terms(0)` to `terms(count - 1)`, lane by lane."""
        code, neutrals = self._code, self._start(width)

        def add(number: Lanes, *totals: Lanes) -> Totals:
            return self._combine(terms(number), totals)

        if count <= _BLOCK or not any(self._rounds):
            return code.loop(0, count, add, neutrals)

        def add_block(number: Lanes, *carried: Lanes) -> Totals:
            """Kahan's summation: what one block's addition loses begins the next block."""
            totals, lost = carried[: len(neutrals)], carried[len(neutrals) :]
            first = number * _BLOCK
            end = (
                first + _BLOCK if count % _BLOCK == 0 else (first + _BLOCK).intrinsic("smin", count)
            )
            block = code.loop(first, end, add, lost)
            grown = self._combine(block, totals)
            losses = zip(self._rounds, totals, block, grown, neutrals, strict=True)
            return grown + [
                _loss(*sums) if rounds else neutral for rounds, *sums, neutral in losses
            ]

        carried = code.loop(0, math.ceil(count / _BLOCK), add_block, neutrals * 2)
        return self._combine(carried[: len(neutrals)], carried[len(neutrals) :])

    def joined(self, parts: Iterable[Totals]) -> Totals:
        return functools.reduce(self._combine, parts)

    def masked(self, terms: Totals, count: int) -> Totals:
        """Makes the lanes from `count` on neutral."""
        width = terms[0].width
        if count == width:
            return terms
        return self._select(terms, [*range(count), *[width] * (width - count)])

    def resized(self, totals: Totals, width: int) -> Totals:
        """Folds the vectors in halves, or pads them, to this width."""
        while (have := totals[0].width) > width:
            halves = (
                self._select(totals, range(start, start + have // 2)) for start in (0, have // 2)
            )
            totals = self._combine(*halves)
        if have == width:
            return totals
        return self._select(totals, [*range(have), *[have] * (width - have)])

    def _select(self, totals: Totals, positions: Sequence[int]) -> Totals:
        return [
            x.shuffle(positions, neutral) for x, neutral in zip(totals, self._neutrals, strict=True)
        ]

    def _start(self, width: int) -> Totals:
        pairs = zip(self._neutrals, self._folds, strict=True)
        return [self._code.constant(neutral, fold.dtype, width) for neutral, fold in pairs]

    def _combine(self, these: Sequence[Lanes], those: Sequence[Lanes]) -> Totals:
        triples = zip(self._folds, these, those, strict=True)
        return [operations.apply(fold.detail, a, b) for fold, a, b in triples]


def _loss(total: Lanes, block: Lanes, grown: Lanes) -> Lanes:
    lost = block - (grown - total)
    return (abs(lost) < math.inf).select(lost, 0)  # An infinite sum must not become NaN.
