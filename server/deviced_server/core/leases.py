"""The live leases."""

import itertools
from collections.abc import Iterator

from deviced.common import limits
from deviced.common.errors import InvalidArgument, LeaseExpired, ResourceExhausted, Unavailable
from deviced.v1 import lease_pb2
from deviced_server.core.lease import Lease

_DEFAULT_SECONDS = 60.0


class Leases:
    def __init__(self) -> None:
        self.is_draining = False
        self.by_client_id: dict[int, Lease] = {}
        self._by_id: dict[str, Lease] = {}
        self._client_ids = itertools.count(1)

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._by_id.values()))

    def create(self, name: str, pid: int, peer: str, timeout: float) -> Lease:
        limits.check_name("a client's name", name)
        if not 0 <= timeout <= limits.MAX_LEASE_SECONDS:
            raise InvalidArgument(
                f"a lease's timeout is up to {limits.MAX_LEASE_SECONDS:,} seconds, not {timeout:g}",
                "BAD_TIMEOUT",
            )
        if self.is_draining:
            raise Unavailable("the server is stopping, and takes no new clients", "DRAINING")
        if len(self._by_id) >= limits.MAX_LEASES:
            raise ResourceExhausted(f"the server has {len(self._by_id):,} leases", "OVER_LIMIT")
        client = lease_pb2.ClientInfo(id=next(self._client_ids), name=name, pid=pid, peer=peer)
        lease = Lease(client, timeout or _DEFAULT_SECONDS, self._forget)
        self._by_id[lease.id] = self.by_client_id[client.id] = lease
        return lease

    def get(self, lease_id: str) -> Lease:
        if lease_id in self._by_id:
            return self._by_id[lease_id]
        if not lease_id:
            raise InvalidArgument("this call needs a lease_id from CreateLease", "NO_LEASE")
        raise LeaseExpired(
            "the lease is unknown: it was closed, timed out, or came from an earlier server; "
            "connect again"
        )

    def _forget(self, lease: Lease) -> None:
        del self._by_id[lease.id], self.by_client_id[lease.client.id]
