"""Lays intermediate arrays out in one block, where each takes the place of those that are dead."""

import bisect

ALIGNMENT = 64


class Workspace:
    def __init__(self) -> None:
        self.nbytes = 0
        self._gaps: list[tuple[int, int]] = []  # Starts and ends, in order, and never adjacent.

    def take(self, nbytes: int) -> int:
        """Returns the offset of the first gap that fits, and grows if none does."""
        size = _aligned(nbytes)
        for position, (start, end) in enumerate(self._gaps):
            if end - start >= size or end == self.nbytes:
                self._gaps[position : position + 1] = [(start + size, end)] * (end - start > size)
                break
        else:
            start = self.nbytes
        self.nbytes = max(self.nbytes, start + size)
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        end = start + _aligned(nbytes)
        first = last = bisect.bisect(self._gaps, (start, start))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]


def _aligned(nbytes: int) -> int:
    return max(-(-nbytes // ALIGNMENT), 1) * ALIGNMENT
