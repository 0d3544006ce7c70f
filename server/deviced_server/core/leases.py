"""The live leases."""

import itertools
from collections.abc import Iterator

from deviced.common import limits
from deviced.common.errors import (
    Error,
    InvalidArgument,
    LeaseExpired,
    ResourceExhausted,
    Unavailable,
)
from deviced.common.recent import RecentEndings
from deviced.v1 import lease_pb2
from deviced_server import logs
from deviced_server.core.identity import Identity, caller
from deviced_server.core.lease import Lease

_DEFAULT_SECONDS = 60.0


class Leases:
    def __init__(self) -> None:
        self.is_draining = False
        self.by_client_id: dict[int, Lease] = {}
        self._by_id: dict[str, Lease] = {}
        self._ended_for_good = RecentEndings[str](limits.MAX_LEASES)
        self._client_ids = itertools.count(1)

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._by_id.values()))

    def create(self, identity: Identity, wanted: lease_pb2.CreateLeaseRequest, peer: str) -> Lease:
        limits.check_name("a client's name", wanted.name)
        limits.check_seconds("a lease's timeout", wanted.timeout_seconds, limits.MAX_LEASE_SECONDS)
        identity.check("lease_seconds", wanted.timeout_seconds)
        if wanted.replaces in self._ended_for_good:
            raise Error.from_proto(self._ended_for_good[wanted.replaces])
        if (earlier := self._by_id.get(wanted.replaces)) and earlier.identity is identity:
            earlier.end("its client has replaced it")
        identity.check("leases", identity.leases + 1)
        if self.is_draining:
            raise Unavailable("the server is stopping, and takes no new clients", "DRAINING")
        if len(self._by_id) >= limits.MAX_LEASES:
            raise ResourceExhausted(f"the server has {len(self._by_id):,} leases", "OVER_LIMIT")
        client = lease_pb2.ClientInfo(
            id=next(self._client_ids),
            name=wanted.name,
            pid=wanted.pid,
            peer=peer,
            identity=identity.name,
        )
        usual = min(_DEFAULT_SECONDS, identity.info.quotas.lease_seconds or _DEFAULT_SECONDS)
        lease = Lease(identity, client, wanted.timeout_seconds or usual, self._forget)
        self._by_id[lease.id] = self.by_client_id[client.id] = lease
        identity.leases += 1
        logs.debug("lease created", **lease.in_logs)
        return lease

    def get(self, lease_id: str) -> Lease:
        """On the lane there is no caller, and the id is all the proof."""
        if (lease := self._by_id.get(lease_id)) and caller.get(lease.identity) is lease.identity:
            return lease
        if not lease_id:
            raise InvalidArgument("this call needs a lease_id from CreateLease", "NO_LEASE")
        if lease_id in self._ended_for_good:
            raise Error.from_proto(self._ended_for_good[lease_id])
        raise LeaseExpired(
            "the lease is unknown: it was closed, timed out, or came from an earlier server"
        )

    def _forget(self, lease: Lease) -> None:
        del self._by_id[lease.id], self.by_client_id[lease.client.id]
        lease.identity.leases -= 1
        if lease.ending is not None and "final" in lease.ending.metadata:
            self._ended_for_good.add(lease.id, lease.ending)
