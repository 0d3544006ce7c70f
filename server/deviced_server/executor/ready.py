"""Chooses which stream runs next."""

import heapq
import itertools
import math

from deviced_server.executor.account import Account
from deviced_server.executor.stream import Owner, Stream

# How much of the time that it did not use an identity or a client can make up for.
_CREDIT_SECONDS = 0.02

_Entry = tuple[int, float, int, int, Stream]


class ReadyStreams:
    """Identities share the device's time equally. Within one, priority decides, and clients of
    equal priority share its time equally. Within a client, equals take turns.

    Each identity and client has a clock, which its work moves on, and the earliest goes first.
    """

    def __init__(self) -> None:
        self.count = 0
        self._of_owner: dict[Owner, list[_Entry]] = {}
        self._arrivals = itertools.count()
        self._clock = 0.0

    def add(self, stream: Stream) -> None:
        lead = stream.turn if stream.keeps_turn else math.inf
        entry = stream.priority, lead, stream.turn, next(self._arrivals), stream
        heapq.heappush(self._of_owner.setdefault(stream.owner, []), entry)
        self.count += 1

    def accounts(self) -> set[Account]:
        return {each.account for each in self._of_owner}

    def pop(self, of: Account | None) -> Stream | None:
        owners = [x for x in self._of_owner if x.account is of] if of else self._of_owner
        if not owners:
            return None
        owner = min(owners, key=self._rank)
        stream = heapq.heappop(self._of_owner[owner])[-1]
        if not self._of_owner[owner]:
            del self._of_owner[owner]
        self.count -= 1
        account = owner.account
        account.clock = max(account.clock, self._clock - _CREDIT_SECONDS)
        owner.clock = max(owner.clock, account.tenants_clock - _CREDIT_SECONDS)
        self._clock = max(self._clock, account.clock)
        account.tenants_clock = max(account.tenants_clock, owner.clock)
        return stream

    def _rank(self, owner: Owner) -> tuple[float, int, float, float]:
        priority, lead, *_ = self._of_owner[owner][0]
        return owner.account.clock, priority, lead, owner.clock
