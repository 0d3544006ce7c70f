"""The fusion-analysis cache: analyses of one graph's instructions, and of pairs of them."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from deviced.common import limits
from deviced.v1.fusion_pb2 import FusionAnalysesStats

A = TypeVar("A")

Key = tuple[int, ...]  # An instruction's id, or a producer's and a consumer's.


class AnalysisCache(Generic[A]):
    """Any thread may use it. It compares only ids, so invalidate an instruction that changes.

    An analysis is computed outside the lock, once however many callers race. One that was begun
    before its invalidation goes to its own caller, and is not kept. The least recently used entries
    go first, and a capacity of 0 turns the cache off.
    """

    def __init__(
        self, analyse: Callable[..., A], capacity: int = limits.MAX_FUSION_ANALYSES
    ) -> None:
        self._analyse = analyse
        self._capacity = capacity
        self._lock = threading.Lock()
        self._entries: OrderedDict[Key, A] = OrderedDict()
        # Each is held by the thread that is computing its key.
        self._pending: dict[Key, threading.Lock] = {}
        self._keys_with: dict[int, set[Key]] = {}  # Of the entries and of those pending.
        self._hits = self._misses = self._invalidations = self._evictions = 0

    def get(self, *key: int) -> A:
        while True:
            with self._lock:
                if key in self._entries:
                    self._hits += 1
                    self._entries.move_to_end(key)
                    return self._entries[key]
                if (computing := self._pending.get(key)) is None:
                    self._misses += 1
                    computing = self._pending[key] = threading.Lock()
                    computing.acquire()
                    self._index(key)
                    break
            with computing:
                pass
        analysis = None
        try:
            return (analysis := self._analyse(*key))
        finally:
            with self._lock:
                if self._pending.get(key) is computing:
                    self._drop(key)
                    if analysis is not None:
                        self._store(key, analysis)
            computing.release()

    def invalidate(self, instruction: int) -> None:
        """Drops its own entry, and every pair with it on either side."""
        with self._lock:
            self._invalidate(instruction)

    def fuse(self, producer: int, consumer: int) -> None:
        """Invalidates a consumer that has absorbed a producer, and gives it the pair's analysis."""
        with self._lock:
            analysis = self._entries.get((producer, consumer))
            self._invalidate(consumer)
            if analysis is not None:
                self._store((consumer,), analysis)

    def clear(self) -> None:
        with self._lock:
            self._invalidations += len(self._entries)
            for table in (self._entries, self._pending, self._keys_with):
                table.clear()

    def stats(self) -> FusionAnalysesStats:
        with self._lock:
            pairs = sum(len(key) == 2 for key in self._entries)
            return FusionAnalysesStats(
                instructions=len(self._entries) - pairs,
                pairs=pairs,
                capacity=self._capacity,
                hits=self._hits,
                misses=self._misses,
                invalidations=self._invalidations,
                evictions=self._evictions,
            )

    def _invalidate(self, instruction: int) -> None:
        for key in list(self._keys_with.get(instruction, ())):
            self._invalidations += key in self._entries
            self._drop(key)

    def _store(self, key: Key, analysis: A) -> None:
        self._entries[key] = analysis
        self._index(key)
        if len(self._entries) > self._capacity:
            self._evictions += 1
            self._drop(next(iter(self._entries)))

    def _index(self, key: Key) -> None:
        for instruction in key:
            self._keys_with.setdefault(instruction, set()).add(key)

    def _drop(self, key: Key) -> None:
        self._entries.pop(key, None)
        self._pending.pop(key, None)
        for instruction in set(key):
            keys = self._keys_with[instruction]
            keys.remove(key)
            if not keys:
                del self._keys_with[instruction]
