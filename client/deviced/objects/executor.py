"""An opened device."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from deviced.common import limits
from deviced.common.ops import Op
from deviced.objects.container import Container
from deviced.objects.handle import check_type
from deviced.objects.mode import Mode, Remote, waits
from deviced.objects.primitive import Primitive
from deviced.objects.records import ExecutorStats, device_record, record
from deviced.objects.stream import Priority, Stream, priority_number
from deviced.session.regions import Regions
from deviced.session.session import Session
from deviced.v1 import executor_pb2, lease_pb2, primitive_pb2, queue_pb2

T = TypeVar("T")


class Executor(Remote[Mode]):
    """One process on the server, which every client of the device shares."""

    def __init__(self, session: Session, info: executor_pb2.Executor) -> None:
        self.id = info.id
        self.pid = info.pid
        self.device = device_record(info.device)
        self._session = session
        self._queue = session.outbox.queue(info.id)
        self._regions = session.lane and Regions(
            session.lane, session.lease_id, self._queue, session.new_handle
        )

    def __repr__(self) -> str:
        return f"<Executor {self.id} on {self.device.local_name}, pid {self.pid}>"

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
    async def get_or_create_primitive(self, descriptor: Op) -> Primitive:
        """Returns the primitive, which is built once however many clients race."""
        op = _descriptor_of(descriptor)
        primitive = Primitive(self, self._session.new_handle(), op, "hit")
        request = primitive_pb2.GetOrCreatePrimitiveRequest(
            scope=self._scope(), primitive_descriptor=op.proto, hold=primitive._handle
        )
        stub = self._session.stubs.primitives
        response = await self._call(stub.GetOrCreatePrimitive, request)
        if response.cache_status == primitive_pb2.CACHE_STATUS_MISS:
            primitive.cache_status = "miss"
        return primitive

    @waits
    async def get_primitive(self, descriptor: Op) -> Primitive:
        """Returns a cached primitive and makes it the most recent, or raises `NotFound`."""
        op = _descriptor_of(descriptor)
        primitive = Primitive(self, self._session.new_handle(), op, "hit")
        request = primitive_pb2.GetPrimitiveRequest(
            scope=self._scope(), primitive_descriptor=op.proto, hold=primitive._handle
        )
        await self._call(self._session.stubs.primitives.GetPrimitive, request)
        return primitive

    @waits
    async def has_primitive(self, descriptor: Op | Primitive) -> bool:
        """Says whether it is cached, and changes nothing."""
        request = primitive_pb2.HasPrimitiveRequest(
            scope=self._scope(), primitive_descriptor=_descriptor_of(descriptor).proto
        )
        return (await self._call(self._session.stubs.primitives.HasPrimitive, request)).cached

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

    def _call(self, method: Callable[..., T], request: object) -> Awaitable[T]:
        return self._session.call(method, request, self._queue)

    def _scope(self, *, after_frees: bool = False) -> lease_pb2.Scope:
        """Places a call after every command so far, and if asked, after every free too."""
        after = self._session.outbox.flush(frees=after_frees)
        return lease_pb2.Scope(lease_id=self._session.lease_id, executor_id=self.id, after=after)


def _descriptor_of(given: Op | Primitive) -> Op:
    check_type(given, (Op, Primitive), "a primitive's lookup")
    return given.descriptor if isinstance(given, Primitive) else given
