"""LeaseService."""

import time
from urllib.parse import unquote

from deviced.common.errors import NotFound
from deviced.v1 import lease_pb2 as pb
from deviced_server.core.identity import caller
from deviced_server.core.lease import UNIX_PEER, Lease
from deviced_server.core.runtime import Runtime
from deviced_server.executor.link_pb2 import Stats
from deviced_server.rpc.handlers import current_call
from deviced_server.rpc.paging import numeric_key, page


class LeaseService:
    def __init__(self, runtime: Runtime, has_lane: bool) -> None:
        self._has_lane = has_lane
        self._runtime = runtime
        self._leases = runtime.leases

    async def CreateLease(self, request: pb.CreateLeaseRequest) -> pb.CreateLeaseResponse:
        scheme, _, address = current_call.get().peer().partition(":")
        peer = UNIX_PEER if scheme == "unix" else unquote(address)
        lease = self._leases.create(caller.get(), request, peer)
        return pb.CreateLeaseResponse(
            lease_id=lease.id,
            client_id=lease.client.id,
            timeout_seconds=lease.timeout,
            has_lane=self._has_lane and peer == UNIX_PEER,
            offers_ticket=lease.identity.name.startswith("group:"),
        )

    async def CloseLease(self, request: pb.CloseLeaseRequest) -> pb.CloseLeaseResponse:
        self._leases.get(request.lease_id).end("its client closed it")
        return pb.CloseLeaseResponse()

    async def ListClients(self, request: pb.ListClientsRequest) -> pb.ListClientsResponse:
        stats = list((await self._runtime.executor_stats(by_client=True)).values())
        leases = {numeric_key(each.client.id): each for each in self._leases}
        clients, token = page(leases, request, lambda key: _describe(leases[key], stats))
        return pb.ListClientsResponse(clients=clients, next_page_token=token)

    async def EvictClient(self, request: pb.EvictClientRequest) -> pb.EvictClientResponse:
        if request.client_id not in self._leases.by_client_id:
            raise NotFound(f"there is no client {request.client_id}", "UNKNOWN_CLIENT")
        self._leases.by_client_id[request.client_id].end("its client was evicted", is_final=True)
        return pb.EvictClientResponse()


def _describe(lease: Lease, executors: list[Stats]) -> pb.ClientInfo:
    held = [each.clients[lease.client.id] for each in executors if lease.client.id in each.clients]
    info = pb.ClientInfo(
        attached=lease.attachment is not None,
        age_seconds=time.monotonic() - lease.created,
        streams=sum(each.streams for each in held),
        arrays=sum(each.arrays for each in held),
        array_bytes=sum(each.array_bytes for each in held),
        queued_commands=sum(each.queued_commands for each in held),
        busy_seconds=sum(each.busy_seconds for each in held),
    )
    info.MergeFrom(lease.client)
    return info
