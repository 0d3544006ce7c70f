"""Counts who has what of this executor."""

from collections import Counter
from collections.abc import Iterable

from deviced_server.executor.account import Account
from deviced_server.executor.link_pb2 import Stats
from deviced_server.executor.memory import MemoryPool
from deviced_server.executor.stream import Stream
from deviced_server.executor.tenant import Tenant
from deviced_server.executor.work import Array


def gather(
    pool: MemoryPool, accounts: Iterable[Account], busy: Iterable[Stream], tenants: Iterable[Tenant]
) -> Stats:
    pool.collect()
    stats, queued = Stats(), Counter[int]()
    for stream in busy:
        queued[stream.owner.client] += len(stream.queue)
    totals = stats.totals
    totals.memory_in_use, totals.memory_peak = pool.in_use, pool.peak
    totals.memory_pooled, totals.queued_commands = pool.pooled, queued.total()
    for account in accounts:
        totals.streams += account.streams
        totals.busy_seconds += account.busy_seconds
        stats.identities[account.terms.name].array_bytes += account.in_use
        stats.identities[account.terms.name].busy_seconds += account.busy_seconds
    for tenant in tenants:
        arrays = {each for each in tenant.handles.values() if isinstance(each, Array)}
        held = stats.clients[tenant.client]
        held.streams, held.arrays = tenant.stream_count, len(arrays)
        held.array_bytes = sum(x.spec.nbytes for x in arrays if x.done and x.error is None)
        held.queued_commands, held.busy_seconds = queued[tenant.client], tenant.busy_seconds
    return stats
