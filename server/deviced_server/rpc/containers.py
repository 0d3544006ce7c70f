"""ContainerService."""

import asyncio
import itertools

from deviced.common import limits
from deviced.v1 import container_pb2 as pb
from deviced.v1.identity_pb2 import ROLE_ADMIN
from deviced_server.core.compartment import Compartment
from deviced_server.core.containers import PinnedArray, Resource
from deviced_server.core.identity import caller
from deviced_server.core.runtime import Runtime
from deviced_server.rpc.handlers import Send
from deviced_server.rpc.paging import page


class ContainerService:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def PutResources(self, request: pb.PutResourcesRequest) -> pb.PutResourcesResponse:
        limits.check_count("resources", len(request.resources), limits.MAX_RESOURCES)
        async with self._runtime.tenancy(request.scope) as tenancy:
            await tenancy.put(request.container, dict(request.resources), replace=request.replace)
        return pb.PutResourcesResponse()

    async def GetResource(self, request: pb.GetResourceRequest) -> pb.GetResourceResponse:
        async with self._runtime.tenancy(request.scope) as tenancy:
            containers, container = tenancy.executor.readable(caller.get(), request.container)
            resource = containers.get(container, request.name)
            await tenancy.bind(resource, request.handle)
        return pb.GetResourceResponse(resource=_describe(request.name, resource))

    async def GetResources(self, request: pb.GetResourcesRequest) -> pb.GetResourcesResponse:
        async with self._runtime.tenancy(request.scope) as tenancy:
            containers, container = tenancy.executor.readable(caller.get(), request.container)
            found = {name: containers.get(container, name) for name in request.handles}
            await asyncio.gather(
                *(tenancy.bind(x, request.handles[name]) for name, x in found.items())
            )
        return pb.GetResourcesResponse(resources=itertools.starmap(_describe, found.items()))

    async def GetOrCreateResource(
        self, request: pb.GetOrCreateResourceRequest, send: Send[pb.GetOrCreateResourceResponse]
    ) -> None:
        async with self._runtime.tenancy(request.scope) as tenancy:
            containers, container = tenancy.executor.writable(caller.get(), request.container)
            resource = await containers.get_or_create(
                container, request.name, lambda: send(pb.GetOrCreateResourceResponse())
            )
            await tenancy.bind(resource, request.handle)
        await send(pb.GetOrCreateResourceResponse(resource=_describe(request.name, resource)))

    async def DeleteResource(self, request: pb.DeleteResourceRequest) -> pb.DeleteResourceResponse:
        executor = self._runtime.executor(request.executor_id)
        containers, container = executor.writable(caller.get(), request.container)
        containers.delete(container, request.name)
        return pb.DeleteResourceResponse()

    async def ListResources(self, request: pb.ListResourcesRequest) -> pb.ListResourcesResponse:
        executor = self._runtime.executor(request.executor_id)
        containers, container = executor.readable(caller.get(), request.container)
        held = containers.resources(container)
        resources, token = page(held, request, lambda name: _describe(name, held[name]))
        return pb.ListResourcesResponse(resources=resources, next_page_token=token)

    async def ListContainers(self, request: pb.ListContainersRequest) -> pb.ListContainersResponse:
        reader = caller.get()
        everywhere = {
            f"{executor.key} {owner.name} {name}": (place, name)
            for executor in self._runtime.executors
            for owner, place in executor.compartments.items()
            for name in place.containers.by_name
            if owner is reader or reader.is_admin or place.containers.is_shared(name, reader.name)
        }
        listed, token = page(everywhere, request, lambda key: _summary(*everywhere[key]))
        return pb.ListContainersResponse(containers=listed, next_page_token=token)

    async def ClearContainers(
        self, request: pb.ClearContainersRequest
    ) -> pb.ClearContainersResponse:
        own = caller.get().name
        by_owner: dict[str, list[str]] = {} if request.containers else {own: []}
        for each in request.containers:
            owner, _, name = each.rpartition(":")
            by_owner.setdefault(owner or own, []).append(name)
        if by_owner.keys() != {own}:
            caller.get().need(ROLE_ADMIN, "clearing another identity's container")
        for executor in self._runtime.executors:
            for identity, place in executor.compartments.items():
                if identity.name in by_owner:
                    place.containers.clear(by_owner[identity.name])
        return pb.ClearContainersResponse()

    async def ShareContainer(self, request: pb.ShareContainerRequest) -> pb.ShareContainerResponse:
        executor = self._runtime.executor(request.executor_id)
        containers, container = executor.writable(caller.get(), request.container)
        containers.share(container, request.identities)
        return pb.ShareContainerResponse()


def _describe(name: str, resource: Resource) -> pb.Resource:
    if isinstance(resource, PinnedArray):
        return pb.Resource(name=name, array=resource.spec)
    return pb.Resource(name=name, primitive=resource.describe())


def _summary(place: Compartment, name: str) -> pb.ContainerInfo:
    resources = place.containers.by_name[name]
    return pb.ContainerInfo(
        device=place.executor.device.name,
        name=name,
        resources=len(resources),
        size_bytes=sum(each.size_bytes for each in resources.values()),
        owner=place.identity.name,
        shared_with=place.containers.shared_with.get(name),
    )
