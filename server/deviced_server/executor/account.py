"""What one identity has of this executor, over all its leases."""

import math

from deviced.common.limits import check_quota
from deviced_server.executor.link_pb2 import Terms
from deviced_server.executor.memory import Allocation, MemoryPool


class Account:
    """All memory is taken through one. It needs the scheduler's lock."""

    def __init__(self, pool: MemoryPool, terms: Terms) -> None:
        self.is_host = pool.is_host
        self.in_use = 0
        self.streams = 0
        self.backlog = 0
        self.busy_seconds = 0.0
        self.clock = 0.0  # Its place in the sharing of the device; see `ReadyStreams`.
        self.tenants_clock = 0.0
        self._pool = pool
        self.agree(terms)

    def agree(self, terms: Terms) -> None:
        self.terms = terms
        self.limit: float = terms.quotas.memory_bytes or math.inf

    def claim(self, nbytes: int, overdraw: bool = False) -> Allocation:
        """Counts memory that the caller gets elsewhere."""
        if self.in_use + nbytes > self.limit and not overdraw:
            self._check_memory(nbytes)
        return self._pool.claim(self, nbytes, overdraw)

    def take(self, nbytes: int) -> Allocation:
        """Claims a block of at least `nbytes`. It holds old data, so the caller must fill it."""
        if self.in_use + nbytes > self.limit:
            self._check_memory(nbytes)
        return self._pool.take(self, nbytes)

    def check(self, quota: str, wanted: int) -> None:
        check_quota(self.terms.name, self.terms.quotas, quota, wanted)

    def _check_memory(self, nbytes: int) -> None:
        self._pool.collect()
        self.check("memory_bytes", self.in_use + nbytes)
