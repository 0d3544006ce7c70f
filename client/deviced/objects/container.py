"""Named arrays and primitives that outlive the client that put them there."""

import contextlib
import inspect
from collections import abc
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from deviced.common import limits
from deviced.common.descriptors import Descriptor, descriptor_from_proto
from deviced.common.errors import (
    AlreadyExists,
    Error,
    FailedPrecondition,
    InvalidArgument,
)
from deviced.common.shared_memory import Mapping
from deviced.common.spec import Spec
from deviced.objects.array import Array
from deviced.objects.handle import Handle, check_type
from deviced.objects.mode import Healing, Mode, waits
from deviced.objects.primitive import Primitive
from deviced.objects.tenancy import Tenancy
from deviced.session import deadline
from deviced.v1 import container_pb2 as pb
from deviced.v1 import lane_pb2

if TYPE_CHECKING:
    from deviced.objects.executor import Executor

Storable = Array | Primitive | ArrayLike


class Container(Healing[Mode]):
    """Memory, not storage: it ends with its executor. Whoever holds a resource keeps it."""

    def __init__(self, executor: "Executor[Mode]", name: str) -> None:
        limits.check_name("a container's name", name)
        self.name = name
        self._executor = executor
        super().__init__(executor._connection)
        self._stub = self._stubs.containers

    def __repr__(self) -> str:
        name = repr(self.name) if self.name else "(default)"
        return f"<Container {name} on {self._executor._tenancy.place}>"

    @waits
    async def put(self, name: str, value: Storable) -> None:
        """Stores an array once it is complete, or a primitive. A taken name is `AlreadyExists`."""
        await self._put({name: value}, replace=False)

    @waits
    async def update(self, values: abc.Mapping[str, Storable]) -> None:
        """Stores all of the values at one moment or none of them, in place of any earlier ones."""
        check_type(values, abc.Mapping, "update")
        await self._put(values, replace=True)

    @waits
    async def get(self, name: str) -> Any:
        """Returns the Array or Primitive, without copying it, or raises `NotFound`."""
        return await self._get(await self._executor._live(), name)

    async def _get(self, tenancy: Tenancy, name: str) -> Array | Primitive:
        slot = _new_slot(tenancy, name)
        request = pb.GetResourceRequest(
            scope=tenancy.scope(), container=self.name, name=name, handle=slot._handle
        )
        return self._fill(slot, (await tenancy.call(self._stub.GetResource, request)).resource)

    @waits
    async def get_many(self, *names: str) -> list[Any]:
        """Like `get` for several names, as they stand at one moment, between `update`s."""
        tenancy = await self._executor._live()
        slots = {name: _new_slot(tenancy, name) for name in names}
        handles = {name: slot._handle for name, slot in slots.items()}
        request = pb.GetResourcesRequest(
            scope=tenancy.scope(), container=self.name, handles=handles
        )
        response = await tenancy.call(self._stub.GetResources, request)
        found = {each.name: self._fill(slots[each.name], each) for each in response.resources}
        return [found[name] for name in names]

    @waits
    async def get_or_create(
        self, name: str, load: abc.Callable[[], Any], timeout: float | None = None
    ) -> Any:
        """Like `get`, but stores what `load()` returns if the name is absent.

        However many clients race, one loads while the others wait. If it fails or dies, the next
        takes over. On the asyncio client, `load` may be a coroutine function.

        `timeout` bounds the wait for another's load, and then that for storing this one's.
        """
        with contextlib.ExitStack() as turn:  # The turn to load lasts as long as the call.
            with deadline.timeout(timeout):
                tenancy = await self._executor._live()
                slot = _new_slot(tenancy, name)
                request = pb.GetOrCreateResourceRequest(
                    scope=tenancy.scope(), container=self.name, name=name, handle=slot._handle
                )
                call = tenancy.session.responses(
                    self._stub.GetOrCreateResource, request, tenancy.queue
                )
                read = turn.enter_context(call)
                response = await read()
            while response is not None and not response.HasField("resource"):
                value = load()
                value = await value if inspect.isawaitable(value) else value
                with deadline.timeout(timeout):
                    with contextlib.suppress(AlreadyExists):  # A plain `put` came first, and wins.
                        await self._put({name: value}, replace=False)
                    response = await read()
        if response is None:
            raise Error(f"the server ended the call without giving {name!r}")
        return self._fill(slot, response.resource)

    @waits
    async def view(self, name: str) -> NDArray[Any]:
        """Returns an array as a read-only NumPy array over the server's own pages.

        It stays valid whatever becomes of the container, the client or the server. It needs a
        client on the server's Unix socket.
        """
        limits.check_name("a resource's name", name)
        return (await self._views([name]))[name]

    @waits
    async def views(self) -> dict[str, NDArray[Any]]:
        """Returns a view of every array in the container, as they stand at one moment."""
        return await self._views([])

    @waits
    async def delete(self, name: str) -> None:
        """Removes a name, or raises `NotFound`."""
        limits.check_name("a resource's name", name)
        tenancy = await self._executor._live()
        request = pb.DeleteResourceRequest(executor_id=tenancy.id, container=self.name, name=name)
        await tenancy.call(self._stub.DeleteResource, request)

    @waits
    async def keys(self) -> list[str]:
        """Returns the names, sorted."""
        return [each.name for each in await self._resources()]

    @waits
    async def describe(self) -> dict[str, Spec | Descriptor]:
        """Returns each array's spec and each primitive's descriptor, by name, and holds none."""
        return {
            each.name: Spec.from_proto(each.array)
            if each.HasField("array")
            else descriptor_from_proto(each.primitive.primitive_descriptor)
            for each in await self._resources()
        }

    async def _resources(self) -> list[pb.Resource]:
        tenancy = await self._executor._live()
        request = pb.ListResourcesRequest(executor_id=tenancy.id, container=self.name)
        pages = await tenancy.session.pages(self._stub.ListResources, request, tenancy.queue)
        return [each for page in pages for each in page.resources]

    @waits
    async def share(self, identities: str | abc.Iterable[str] = "*") -> None:
        """Lets these identities read it, as "OWNER:NAME", in place of any earlier ones.

        "*" means all of them, and an empty list makes it private again.
        """
        names = [identities] if isinstance(identities, str) else list(identities)
        for name in names:
            limits.check_name("an identity's name", name)
        tenancy = await self._executor._live()
        request = pb.ShareContainerRequest(
            executor_id=tenancy.id, container=self.name, identities=names
        )
        await tenancy.call(self._stub.ShareContainer, request)

    async def _put(self, values: abc.Mapping[str, Storable], *, replace: bool) -> None:
        tenancy = await self._executor._live()
        held: dict[str, Handle] = {}
        stream = None
        for name, value in values.items():
            limits.check_name("a resource's name", name)
            if isinstance(value, Primitive) and value._captured:
                raise InvalidArgument(
                    f"the function of {name!r} took Arrays or over 2 MiB of constants from its "
                    "surroundings; make them its arguments, and put them in the container too",
                    "CAPTURED_ARRAYS",
                )
            if isinstance(value, Array | Primitive):
                held[name] = value
            elif isinstance(value, Descriptor):
                message = (
                    f"the value for {name!r} is a descriptor; get_or_create_primitive builds it"
                )
                raise InvalidArgument(message, "BAD_TYPE")
            elif value is None:
                raise InvalidArgument(f"the value for {name!r} is None", "BAD_ARRAY")
            else:
                stream = stream or self._executor._stream_on(tenancy)
                held[name] = stream.upload(value)
                await stream._credit.drain()
        handles = {name: each._handle_on(tenancy) for name, each in held.items()}
        request = pb.PutResourcesRequest(
            scope=tenancy.scope(), container=self.name, resources=handles, replace=replace
        )
        await tenancy.call(self._stub.PutResources, request)

    async def _views(self, names: list[str]) -> dict[str, NDArray[Any]]:
        tenancy = await self._executor._live()
        seconds = deadline.left()
        views = lane_pb2.Views(container=self.name, names=names)
        request = lane_pb2.LaneRequest(scope=tenancy.scope(), views=views)
        if (lane := tenancy.session.lane) is None:
            raise FailedPrecondition(
                "views need the same-host lane: connect to the server's Unix socket, and leave "
                "its --lane on; elsewhere, use get and download",
                "NO_LANE",
            )

        def map_all() -> dict[str, NDArray[Any]]:
            mapped = {}
            for response, memfd in lane.memfds(request, seconds):
                with memfd:
                    memory = Mapping(memfd.fileno(), writable=False).as_bytes()
                shape, dtype, _ = Spec.from_proto(response.spec)
                mapped[response.name] = np.ndarray(shape, dtype, memory)
            return dict(sorted(mapped.items()))

        return await tenancy.session.offload(map_all, tenancy.queue)

    def _fill(self, slot: Handle, resource: pb.Resource) -> Array | Primitive:
        handle, slot._handle = slot._handle, 0
        if resource.HasField("array"):
            return Array(slot._tenancy, handle, Spec.from_proto(resource.array))
        descriptor = descriptor_from_proto(resource.primitive.primitive_descriptor)
        primitive = Primitive(self._executor, slot._tenancy, descriptor)
        primitive._handle, primitive._found_at = handle, (self.name, resource.name)
        return primitive._learn(resource.primitive)


def _new_slot(tenancy: Tenancy, name: str) -> Handle:
    """Returns a handle that frees itself if the call that is to fill it is interrupted."""
    limits.check_name("a resource's name", name)
    return Handle(tenancy, tenancy.session.new_handle())
