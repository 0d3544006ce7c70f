"""An opened device."""

import weakref
from typing import Any

from deviced.common import limits
from deviced.common.descriptors import Descriptor
from deviced.common.errors import DeadlineExceeded, DeviceLost, Error, InvalidArgument, NotFound
from deviced.common.graph import Graph
from deviced.common.kernel import Kernel
from deviced.common.model import OnnxModel
from deviced.common.ops import Op
from deviced.objects.container import Container
from deviced.objects.fusion import Explanation, FusionAnalyses
from deviced.objects.handle import check_type
from deviced.objects.mode import Healing, Mode, waits
from deviced.objects.primitive import Primitive
from deviced.objects.records import Device, ExecutorStats, record
from deviced.objects.stream import Priority, Stream, priority_number
from deviced.objects.tenancy import Tenancy
from deviced.session.connection import Connection
from deviced.session.session import Session
from deviced.v1 import executor_pb2, fusion_pb2, primitive_pb2


class Executor(Healing[Mode]):
    """One process on the server, which every client of the device shares.

    If that process or the server ends, the next use of this object opens a new one.
    """

    def __init__(
        self, connection: Connection, session: Session, info: executor_pb2.Executor
    ) -> None:
        super().__init__(connection)
        self.sandbox = info.sandbox
        self.identity = info.identity  # Whose sandbox it is.
        self._tenancy = Tenancy(session, info)
        self._primitives: weakref.WeakSet[Primitive] = weakref.WeakSet()
        self._has_lost_primitives = False

    @property
    def id(self) -> int:
        return self._tenancy.id

    @property
    def pid(self) -> int:
        return self._tenancy.info.pid

    @property
    def device(self) -> Device:
        return self._tenancy.device

    def __repr__(self) -> str:
        return repr(self._tenancy)

    def create_stream(self, name: str = "", priority: Priority = "default") -> Stream[Mode]:
        """Makes a stream, without a round trip. A lower integer priority runs sooner.

        Under asyncio, `async with` waits for a lost executor's successor, which this call cannot.
        """
        limits.check_name("a stream's name", name)
        priority_number(priority)
        tenancy = self._tenancy
        if (transport := tenancy.session.transport).blocks:
            tenancy = tenancy if tenancy.is_ready() else transport.drive(self._live())
        elif tenancy.queue.failure is not None:
            self._session.check_usable()
            self._connection.in_background(self._live())
            return Stream(tenancy, self, name, priority)
        return Stream.create(tenancy, self, name, priority)

    def container(self, name: str = "") -> Container[Mode]:
        """Returns a container, which its first `put` makes. With no name, the default one.

        "alice:weights" is one that the identity alice has shared.
        """
        return Container(self, name)

    @waits
    async def get_or_create_primitive(self, descriptor: Descriptor) -> Primitive:
        """Returns the primitive, which is built once however many clients race."""
        descriptor = _descriptor_of(descriptor)
        return await Primitive(self, await self._live(), descriptor)._get_or_create()

    @waits
    async def get_primitive(self, descriptor: Descriptor) -> Primitive:
        """Returns a cached primitive and makes it the most recent, or raises `NotFound`."""
        descriptor = _descriptor_of(descriptor)
        return await Primitive(self, await self._live(), descriptor)._get()

    @waits
    async def has_primitive(self, descriptor: Descriptor | Primitive) -> bool:
        """Says whether it is cached, and changes nothing."""
        tenancy = await self._live()
        request = primitive_pb2.HasPrimitiveRequest(
            scope=tenancy.scope(), primitive_descriptor=_descriptor_of(descriptor).proto
        )
        return (await tenancy.call(self._stubs.primitives.HasPrimitive, request)).cached

    @waits
    async def explain(self, graph: Graph | Primitive, *, measure: bool = True) -> Explanation:
        """Plans a graph, and says what was fused and why. `measure` also times each kernel."""
        graph, tenancy = _graph_of(graph, "explain"), await self._live()
        request = fusion_pb2.ExplainRequest(
            scope=tenancy.scope(), graph=graph.proto.graph, measure=measure
        )
        return Explanation.from_proto(
            graph, await tenancy.call(self._stubs.fusion.Explain, request)
        )

    @waits
    async def fusion_analyses(
        self, graph: Graph | Primitive, *, capacity: int = limits.MAX_FUSION_ANALYSES
    ) -> FusionAnalyses[Mode]:
        """Gives this client a fusion-analysis cache of its own for one graph."""
        if not 0 < capacity <= limits.MAX_FUSION_ANALYSES:
            message = f"a capacity is from 1 to {limits.MAX_FUSION_ANALYSES:,}, and not {capacity}"
            raise InvalidArgument(message, "BAD_CAPACITY")
        graph, tenancy = _graph_of(graph, "fusion_analyses"), await self._live()
        analyses: FusionAnalyses[Mode] = FusionAnalyses(
            tenancy, tenancy.session.new_handle(), graph
        )
        request = fusion_pb2.CreateFusionAnalysesRequest(
            scope=tenancy.scope(),
            graph=graph.proto.graph,
            analyses=analyses._handle,
            capacity=capacity,
        )
        await tenancy.call(self._stubs.fusion.CreateFusionAnalyses, request)
        return analyses

    @waits
    async def stats(self) -> ExecutorStats:
        """Returns the memory use and load, over all clients. It opens no executor."""
        return await self._stats()

    @waits
    async def memory_in_use(self) -> int:
        """Returns the bytes of every client's live arrays and running ops."""
        return (await self._stats()).memory_in_use

    @waits
    async def close(self) -> None:
        """Ends the executor for every client, with its arrays, containers and primitives."""
        tenancy = await self._found(may_open=False)
        request = executor_pb2.CloseExecutorRequest(executor_id=tenancy.id)
        await tenancy.call(self._stubs.executors.CloseExecutor, request)
        loss = DeviceLost(f"{tenancy!r} was closed on request").to_proto()
        tenancy.session.outbox.lose_executor(tenancy.id, loss)  # The notice may come later.

    async def _stats(self) -> ExecutorStats:
        tenancy = await self._found(may_open=False)
        request = executor_pb2.GetExecutorStatsRequest(scope=tenancy.scope(after_frees=True))
        response = await tenancy.call(self._stubs.executors.GetExecutorStats, request)
        return record(ExecutorStats, response.stats)

    def _stream_on(self, tenancy: Tenancy) -> Stream[Mode]:
        return Stream.create(tenancy, self, "", "default")

    async def _live(self) -> Tenancy:
        tenancy = await self._found(may_open=True)
        await self._renew_primitives()
        return tenancy

    async def _found(self, *, may_open: bool) -> Tenancy:
        if self._tenancy.is_ready():
            return self._tenancy
        session = await self._connection.live()
        if (loss := self._tenancy.queue.failure) is not None:
            wanted = executor_pb2.GetOrCreateExecutorRequest(
                device=self.device.local_name, sandbox=self.sandbox
            )
            stub = self._stubs.executors
            method: Any = stub.GetOrCreateExecutor if may_open else stub.GetExecutor
            try:
                info = (await session.call(method, wanted)).executor
            except NotFound:
                raise Error.from_proto(loss) from None
            if info.identity != self.identity:  # An admin was looking at another's sandbox.
                raise Error.from_proto(loss)
            self._follow(session, info)
        return self._tenancy

    def _follow(self, session: Session, info: executor_pb2.Executor) -> None:
        """Handles compare tenancies, so there is one for each process, even if threads race."""
        known = self._tenancy
        if known.session is not session or known.id < info.id:
            fresh = Tenancy(session, info)
            if self._tenancy is known and fresh.queue.failure is None:
                self._tenancy, self._has_lost_primitives = fresh, True
                loss = DeviceLost(f"{known!r} has ended").to_proto()
                known.session.outbox.lose_executor(known.id, loss)

    async def _renew_primitives(self) -> None:
        """Under asyncio, `run` cannot wait for this. A failure shows when its primitive is used."""
        if self._has_lost_primitives and not self._session.transport.blocks:
            tenancy = self._tenancy
            for each in [x for x in self._primitives if x._tenancy is not tenancy]:
                try:
                    await each._renew(tenancy)
                except DeadlineExceeded:  # It is this caller's alone, so the next tries again.
                    raise
                except Error:
                    continue
            self._has_lost_primitives = self._tenancy is not tenancy


def _descriptor_of(given: Descriptor | Primitive) -> Descriptor:
    check_type(given, (Op, Graph, Kernel, OnnxModel, Primitive), "a primitive's lookup")
    return given.descriptor if isinstance(given, Primitive) else given


def _graph_of(given: Graph | Primitive, method: str) -> Graph:
    graph = given.descriptor if isinstance(given, Primitive) else given
    check_type(graph, Graph, method)
    assert isinstance(graph, Graph)
    return graph
