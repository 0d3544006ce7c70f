"""Affine indices. Slicing, transposing and broadcasting change these, and move no data."""

import functools
import math
from collections.abc import Iterable

from deviced.common.spec import Shape

# An offset, plus a multiple of each of some axes' counters. An axis of size 1 never appears.
Affine = tuple[int, tuple[tuple[int, int], ...]]
# Where an element is along each of its array's axes.
Index = tuple[Affine, ...]

ZERO: Affine = (0, ())

_remembered = functools.lru_cache(4096)


def counter(axis: int, size: int, start: int = 0, step: int = 1) -> Affine:
    return (start, ((axis, step),) if size != 1 else ())


@_remembered
def identity(shape: Shape) -> Index:
    return tuple(counter(axis, size) for axis, size in enumerate(shape))


@_remembered
def compose(view: Index, index: Index) -> Index:
    """Returns where a view's element at `index` is in the array behind it."""
    return tuple(
        combine(offset, ((index[axis], factor) for axis, factor in terms)) for offset, terms in view
    )


@_remembered
def flatten(index: Index, shape: Shape) -> Affine:
    """Returns the element's place in a contiguous array."""
    return combine(0, zip(index, contiguous_strides(shape), strict=True))


@_remembered
def axes_of(index: Index) -> int:
    """Returns the axes on which the index depends, a bit for each."""
    return bits({axis for _, terms in index for axis, _ in terms})


def bits(axes: Iterable[int]) -> int:
    return sum(1 << axis for axis in axes)


def combine(offset: int, multiples: Iterable[tuple[Affine, int]]) -> Affine:
    factors: dict[int, int] = {}
    for (start, terms), multiple in multiples:
        offset += start * multiple
        for axis, factor in terms:
            factors[axis] = factors.get(axis, 0) + factor * multiple
    return offset, tuple(sorted(each for each in factors.items() if each[1]))


def strides_of(place: Affine, rank: int) -> tuple[int, ...]:
    factors = dict(place[1])
    return tuple(factors.get(axis, 0) for axis in range(rank))


def contiguous_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def split(old: Shape, new: Shape) -> Index | None:
    """Returns the view for a reshape that only splits axes. One that merges some is not affine."""
    view, parts = [], [(axis, size) for axis, size in enumerate(new) if size != 1][::-1]
    for left in old:
        terms = []
        while left > 1:
            axis, size = parts.pop()
            if left % size:
                return None
            left //= size
            terms.append((axis, left))
        view.append((0, tuple(terms)))
    return tuple(view)
