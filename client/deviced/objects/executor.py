"""An opened device."""

import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

from deviced.common import limits
from deviced.common.descriptors import Descriptor
from deviced.common.errors import FailedPrecondition, InvalidArgument
from deviced.common.graph import Graph
from deviced.common.kernel import Kernel
from deviced.common.model import NEEDS_BYTES, OnnxModel
from deviced.common.ops import Op
from deviced.objects import models
from deviced.objects.array import Array
from deviced.objects.container import Container
from deviced.objects.fusion import Explanation, FusionAnalyses
from deviced.objects.handle import check_type
from deviced.objects.mode import Mode, Remote, waits
from deviced.objects.primitive import CacheStatus, Primitive
from deviced.objects.records import ExecutorStats, device_record, record
from deviced.objects.stream import Priority, Stream, priority_number
from deviced.session.regions import Regions
from deviced.session.session import Session
from deviced.v1 import executor_pb2, fusion_pb2, lease_pb2, primitive_pb2, queue_pb2

T = TypeVar("T")

_STATUSES: dict[int, CacheStatus] = {
    primitive_pb2.CACHE_STATUS_MISS: "miss",
    primitive_pb2.CACHE_STATUS_HIT: "hit",
    primitive_pb2.CACHE_STATUS_DISK: "disk",
}


class Executor(Remote[Mode]):
    """One process on the server, which every client of the device shares."""

    def __init__(self, session: Session, info: executor_pb2.Executor) -> None:
        self.id = info.id
        self.pid = info.pid
        self.sandbox = info.sandbox
        self.device = device_record(info.device)
        self._session = session
        self._queue = session.outbox.queue(info.id)
        self._default_streams = weakref.WeakValueDictionary[int, Stream[Mode]]()  # By caller.
        self._regions = session.lane and Regions(
            session.lane, session.lease_id, self._queue, session.new_handle
        )

    def __repr__(self) -> str:
        kind = "Sandbox" if self.sandbox else "Executor"
        return f"<{kind} {self.id} on {self.device.local_name}, pid {self.pid}>"

    def create_stream(self, name: str = "", priority: Priority = "default") -> Stream[Mode]:
        """Makes a stream, without a round trip. A lower integer priority runs sooner."""
        limits.check_name("a stream's name", name)
        settings = queue_pb2.NewStream(name=name, priority=priority_number(priority))
        stream = Stream(self, self._session.new_handle(), name, priority)
        stream._add(queue_pb2.Command(stream=stream.id, create=settings))
        return stream

    def container(self, name: str = "") -> Container[Mode]:
        """Returns a container, which its first `put` makes. With no name, the default one."""
        return Container(self, name)

    @waits
    async def get_or_create_primitive(self, descriptor: Descriptor) -> Primitive:
        """Returns the primitive, which is built once however many clients race."""
        primitive = Primitive(self, self._session.new_handle(), _descriptor_of(descriptor))
        request = primitive_pb2.GetOrCreatePrimitiveRequest(
            scope=self._scope(),
            primitive_descriptor=primitive.descriptor.proto,
            hold=primitive._handle,
        )
        stub = self._session.stubs.primitives
        try:
            response = await self._call(stub.GetOrCreatePrimitive, request)
        except FailedPrecondition as error:
            if error.reason != NEEDS_BYTES or not isinstance(primitive.descriptor, OnnxModel):
                raise
            response = await models.upload(self, request, primitive.descriptor)
        primitive.cache_status = _STATUSES[response.cache_status]
        return self._with_captured(primitive._learn(response.primitive))

    @waits
    async def get_primitive(self, descriptor: Descriptor) -> Primitive:
        """Returns a cached primitive and makes it the most recent, or raises `NotFound`."""
        primitive = Primitive(self, self._session.new_handle(), _descriptor_of(descriptor))
        request = primitive_pb2.GetPrimitiveRequest(
            scope=self._scope(),
            primitive_descriptor=primitive.descriptor.proto,
            hold=primitive._handle,
        )
        response = await self._call(self._session.stubs.primitives.GetPrimitive, request)
        return self._with_captured(primitive._learn(response.primitive))

    @waits
    async def has_primitive(self, descriptor: Descriptor | Primitive) -> bool:
        """Says whether it is cached, and changes nothing."""
        request = primitive_pb2.HasPrimitiveRequest(
            scope=self._scope(), primitive_descriptor=_descriptor_of(descriptor).proto
        )
        return (await self._call(self._session.stubs.primitives.HasPrimitive, request)).cached

    @waits
    async def explain(self, graph: Graph | Primitive, *, measure: bool = True) -> Explanation:
        """Plans a graph, and says what was fused and why. `measure` also times each kernel."""
        graph = _graph_of(graph, "explain")
        request = fusion_pb2.ExplainRequest(
            scope=self._scope(), graph=graph.proto.graph, measure=measure
        )
        plan = await self._call(self._session.stubs.fusion.Explain, request)
        return Explanation.from_proto(graph, plan)

    @waits
    async def fusion_analyses(
        self, graph: Graph | Primitive, *, capacity: int = limits.MAX_FUSION_ANALYSES
    ) -> FusionAnalyses[Mode]:
        """Gives this client a fusion-analysis cache of its own for one graph."""
        if not 0 < capacity <= limits.MAX_FUSION_ANALYSES:
            message = f"a capacity is from 1 to {limits.MAX_FUSION_ANALYSES:,}, and not {capacity}"
            raise InvalidArgument(message, "BAD_CAPACITY")
        graph = _graph_of(graph, "fusion_analyses")
        analyses = FusionAnalyses(self, self._session.new_handle(), graph)
        request = fusion_pb2.CreateFusionAnalysesRequest(
            scope=self._scope(),
            graph=graph.proto.graph,
            analyses=analyses._handle,
            capacity=capacity,
        )
        await self._call(self._session.stubs.fusion.CreateFusionAnalyses, request)
        return analyses

    @waits
    async def stats(self) -> ExecutorStats:
        """Returns the memory use and load, over all clients."""
        return await self._stats()

    @waits
    async def memory_in_use(self) -> int:
        """Returns the bytes of every client's live arrays and running ops."""
        return (await self._stats()).memory_in_use

    @waits
    async def close(self) -> None:
        """Ends the executor for every client, with its arrays, containers and primitives."""
        request = executor_pb2.CloseExecutorRequest(executor_id=self.id)
        await self._call(self._session.stubs.executors.CloseExecutor, request)

    async def _stats(self) -> ExecutorStats:
        request = executor_pb2.GetExecutorStatsRequest(scope=self._scope(after_frees=True))
        response = await self._call(self._session.stubs.executors.GetExecutorStats, request)
        return record(ExecutorStats, response.stats)

    def _with_captured(self, primitive: Primitive) -> Primitive:
        if isinstance(graph := primitive.descriptor, Graph) and graph.captured:
            upload = self.create_stream().upload
            primitive._captured = tuple(
                x if type(x) is Array else upload(x) for x in graph.captured
            )
        return primitive

    def _call(self, method: Callable[..., T], request: object) -> Awaitable[T]:
        return self._session.call(method, request, self._queue)

    def _scope(self, *, after_frees: bool = False) -> lease_pb2.Scope:
        """Places a call after every command so far, and if asked, after every free too."""
        after = self._session.outbox.flush(frees=after_frees)
        return lease_pb2.Scope(lease_id=self._session.lease_id, executor_id=self.id, after=after)


def _descriptor_of(given: Descriptor | Primitive) -> Descriptor:
    check_type(given, (Op, Graph, Kernel, OnnxModel, Primitive), "a primitive's lookup")
    return given.descriptor if isinstance(given, Primitive) else given


def _graph_of(given: Graph | Primitive, method: str) -> Graph:
    graph = given.descriptor if isinstance(given, Primitive) else given
    check_type(graph, Graph, method)
    assert isinstance(graph, Graph)
    return graph
