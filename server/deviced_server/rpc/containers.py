"""ContainerService."""

import asyncio
import itertools

from deviced.common import limits
from deviced.v1 import container_pb2 as pb
from deviced_server.core.containers import PinnedArray, Resource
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
            resource = tenancy.executor.containers.get(request.container, request.name)
            await tenancy.bind(resource, request.handle)
        return pb.GetResourceResponse(resource=_describe(request.name, resource))

    async def GetResources(self, request: pb.GetResourcesRequest) -> pb.GetResourcesResponse:
        async with self._runtime.tenancy(request.scope) as tenancy:
            found = {
                x: tenancy.executor.containers.get(request.container, x) for x in request.handles
            }
            await asyncio.gather(
                *(tenancy.bind(x, request.handles[name]) for name, x in found.items())
            )
        return pb.GetResourcesResponse(resources=itertools.starmap(_describe, found.items()))

    async def GetOrCreateResource(
        self, request: pb.GetOrCreateResourceRequest, send: Send[pb.GetOrCreateResourceResponse]
    ) -> None:
        async with self._runtime.tenancy(request.scope) as tenancy:
            resource = await tenancy.executor.containers.get_or_create(
                request.container, request.name, lambda: send(pb.GetOrCreateResourceResponse())
            )
            await tenancy.bind(resource, request.handle)
        await send(pb.GetOrCreateResourceResponse(resource=_describe(request.name, resource)))

    async def DeleteResource(self, request: pb.DeleteResourceRequest) -> pb.DeleteResourceResponse:
        containers = self._runtime.executor(request.executor_id).containers
        containers.delete(request.container, request.name)
        return pb.DeleteResourceResponse()

    async def ListResources(self, request: pb.ListResourcesRequest) -> pb.ListResourcesResponse:
        held = self._runtime.executor(request.executor_id).containers.resources(request.container)
        names, token = page(
            {x: x for x in held}, request, lambda x: _describe(x, held[x]).ByteSize()
        )
        resources = [_describe(name, held[name]) for name in names]
        return pb.ListResourcesResponse(resources=resources, next_page_token=token)

    async def ListContainers(self, request: pb.ListContainersRequest) -> pb.ListContainersResponse:
        everywhere = {
            f"{executor.key} {name}": (executor.device.name, name, resources)
            for executor in self._runtime.executors
            for name, resources in executor.containers.by_name.items()
        }
        listed, token = page(everywhere, request)
        response = pb.ListContainersResponse(next_page_token=token)
        for device, name, resources in listed:
            size = sum(each.size_bytes for each in resources.values())
            response.containers.add(
                device=device, name=name, resources=len(resources), size_bytes=size
            )
        return response

    async def ClearContainers(
        self, request: pb.ClearContainersRequest
    ) -> pb.ClearContainersResponse:
        for executor in self._runtime.executors:
            executor.containers.clear(request.containers)
        return pb.ClearContainersResponse()


def _describe(name: str, resource: Resource) -> pb.Resource:
    if isinstance(resource, PinnedArray):
        return pb.Resource(name=name, array=resource.spec)
    return pb.Resource(name=name, primitive=resource.describe())
