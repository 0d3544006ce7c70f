"""Knows when a change in place would have shown through another array in NumPy.

A graph has no shared memory, so such an array goes stale, and using it is refused.
"""

from typing import Any, NamedTuple

from deviced.common.spec import Shape

Part = tuple[range, ...] | None  # Of the array that owns the memory. None is all of it.


class Alias(NamedTuple):
    changes: list[Part]  # Of all the arrays that share the memory.
    seen: int = 0  # How many of those this array has taken in.
    part: Part = None
    is_owner: bool = True

    def view(self, shape: Shape, key: tuple[Any, ...] | None = None) -> "Alias":
        """`key` is a slice's, of an array of this shape. A view of a view counts as all of that."""
        part = self.part
        if key is not None and self.is_owner:
            items = (each for each in key if each is not None)
            picked = (range(size)[item] for size, item in zip(shape, items, strict=True))
            part = tuple(range(x, x + 1) if isinstance(x, int) else x for x in picked)
        return Alias(self.changes, len(self.changes), part, is_owner=False)

    def changed(self) -> "Alias":
        self.changes.append(self.part)
        return self._replace(seen=len(self.changes))

    def is_stale(self) -> bool:
        return any(_may_overlap(self.part, each) for each in self.changes[self.seen :])


def _may_overlap(these: Part, those: Part) -> bool:
    if these is None or those is None:
        return True
    return all(
        a and b and min(a[0], a[-1]) <= max(b[0], b[-1]) and min(b[0], b[-1]) <= max(a[0], a[-1])
        for a, b in zip(these, those, strict=True)
    )
