"""Something built to run on one executor."""

import contextlib
from typing import TYPE_CHECKING, Any, Literal, Self

from deviced.common.descriptors import Descriptor
from deviced.common.errors import FailedPrecondition, NotFound
from deviced.common.graph import Graph
from deviced.common.kernel import Parameter
from deviced.common.model import NEEDS_BYTES, OnnxModel
from deviced.common.signature import TensorInfo, by_name
from deviced.objects import models
from deviced.objects.array import Array
from deviced.objects.handle import Handle
from deviced.objects.tenancy import Tenancy
from deviced.v1 import primitive_pb2 as pb

if TYPE_CHECKING:
    from deviced.objects.executor import Executor

CacheStatus = Literal["miss", "hit", "disk"]

_STATUSES: dict[int, CacheStatus] = {
    pb.CACHE_STATUS_MISS: "miss",
    pb.CACHE_STATUS_HIT: "hit",
    pb.CACHE_STATUS_DISK: "disk",
}


class Primitive(Handle):
    """It keeps working for as long as it is held: after its eviction, and on a new executor."""

    def __init__(self, parent: "Executor[Any]", tenancy: Tenancy, descriptor: Descriptor) -> None:
        super().__init__(tenancy, tenancy.session.new_handle())
        self.descriptor = descriptor
        self.cache_status: CacheStatus = "hit"
        self.parameters: tuple[Parameter, ...] = ()  # A source kernel's.
        # A model's.
        self.inputs: dict[str, TensorInfo] = {}
        self.outputs: dict[str, TensorInfo] = {}
        self._parent = parent
        self._captured: tuple[Array, ...] = ()  # Its graph's, uploaded once.
        self._found_at: tuple[str, str] | None = None  # A container, and a name there.

    def __repr__(self) -> str:
        return f"<Primitive {self.descriptor.title} on {self._tenancy.place}>"

    async def _get_or_create(self) -> Self:
        tenancy, descriptor = self._tenancy, self.descriptor
        request = pb.GetOrCreatePrimitiveRequest(
            scope=tenancy.scope(), primitive_descriptor=descriptor.proto, hold=self._handle
        )
        try:
            response = await tenancy.call(
                tenancy.session.stubs.primitives.GetOrCreatePrimitive, request
            )
        except FailedPrecondition as error:
            if error.reason != NEEDS_BYTES or not isinstance(descriptor, OnnxModel):
                raise
            response = await models.upload(tenancy, request, descriptor)
        self.cache_status = _STATUSES[response.cache_status]
        return self._learn(response.primitive)

    async def _get(self) -> Self:
        tenancy = self._tenancy
        request = pb.GetPrimitiveRequest(
            scope=tenancy.scope(), primitive_descriptor=self.descriptor.proto, hold=self._handle
        )
        response = await tenancy.call(tenancy.session.stubs.primitives.GetPrimitive, request)
        return self._learn(response.primitive)

    def _learn(self, built: pb.Primitive) -> Self:
        self.parameters = tuple(map(Parameter.from_proto, built.parameters))
        self.inputs, self.outputs = by_name(built.model_inputs), by_name(built.model_outputs)
        if isinstance(graph := self.descriptor, Graph) and graph.captured:
            upload = self._parent._stream_on(self._tenancy).upload
            self._captured = tuple(x if type(x) is Array else upload(x) for x in graph.captured)
        self._parent._primitives.add(self)
        return self

    def _handle_on(self, tenancy: Tenancy) -> int:
        if self._tenancy is not tenancy and tenancy is self._parent._tenancy:
            tenancy.session.transport.start(self._renew(tenancy))
        return super()._handle_on(tenancy)

    async def _renew(self, tenancy: Tenancy) -> None:
        """Finds itself again, after its executor or its lease was lost."""
        fresh = None
        if self._found_at is not None:  # Only there can another identity's model be had.
            with contextlib.suppress(NotFound):
                container, name = self._found_at
                fresh = await self._parent.container(container)._get(tenancy, name)
        if not isinstance(fresh, Primitive) or fresh.descriptor != self.descriptor:
            try:
                fresh = await Primitive(self._parent, tenancy, self.descriptor)._get_or_create()
            except FailedPrecondition as error:
                if error.reason != NEEDS_BYTES or self._found_at is None:
                    raise
                where = "{1!r} in the container {0!r}".format(*self._found_at)
                raise NotFound(
                    f"this model was lost, and is no longer {where}", "UNKNOWN_RESOURCE"
                ) from None
        if self._tenancy.queue.failure is not None:  # Or another thread came first.
            self._captured, self.cache_status = fresh._captured, fresh.cache_status
            self._tenancy, self._handle, fresh._handle = tenancy, fresh._handle, 0
