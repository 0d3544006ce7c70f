"""Answers the server's calls, one at a time, on the executor's main thread."""

from collections.abc import Callable
from typing import Any

from deviced.common import limits
from deviced.common.errors import InvalidArgument
from deviced.v1 import device_pb2, event_pb2, executor_pb2, queue_pb2, stream_pb2
from deviced_server.backends.driver import Driver
from deviced_server.executor.link_pb2 import ArrayInfo, Built, Call, Holdings, Reply, Stats
from deviced_server.executor.memory import MemoryPool
from deviced_server.executor.port import Port
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.scheduler import Scheduler
from deviced_server.executor.stream import Stream
from deviced_server.executor.tenant import Tenant
from deviced_server.executor.uploads import ChunkedUpload
from deviced_server.executor.work import Array, Event, Outcome, describe_failure


class Service:
    """Each kind of Call has a method of its name, which posts the reply when it is due."""

    def __init__(self, port: Port, driver: Driver, device: device_pb2.Device) -> None:
        self._port = port
        self._driver = driver
        self._description = device.description
        self._pool = MemoryPool(device.name, device.memory_limit, driver.allocate)
        self._scheduler = Scheduler(self._pool, driver.concurrency, port.flush)
        self._tenants: dict[int, Tenant] = {}
        self._pins: dict[int, Any] = {}

    def serve(self) -> None:
        while True:
            call, payload_bytes = self._port.read_call()
            kind = call.WhichOneof("kind")
            # Chunks move without the scheduler's lock, as their pin alone keeps their memory.
            if kind == "write_chunk":
                self._port.read_payload(self._pins[call.write_chunk].next_span(payload_bytes))
            elif kind == "read_chunk":
                self._read_chunk(call)
            else:
                with self._scheduler:
                    try:
                        getattr(self, f"_{kind}")(call)
                    except Exception as exception:
                        self._reply(call.id, error=describe_failure(exception))

    def _reply(self, call_id: int, **kind: Any) -> None:
        if call_id:
            self._port.post(Reply(id=call_id, **kind))

    def _reply_when_done(
        self, call_id: int, outcome: Outcome, describe: Callable[[Reply], None]
    ) -> None:
        def reply() -> None:
            message = Reply(id=call_id, error=outcome.error)
            if outcome.error is None:
                describe(message)
            self._port.post(message)

        self._scheduler.when_done(outcome, reply)

    def _tenant(self, call: Call) -> Tenant:
        if call.client not in self._tenants:
            self._tenants[call.client] = Tenant(call.client, self._scheduler, self._port)
        return self._tenants[call.client]

    def _end_lease(self, call: Call) -> None:
        self._tenant(call).end(call.end_lease)
        del self._tenants[call.client]

    # Batches

    def _submit(self, call: Call) -> None:
        tenant, submit = self._tenant(call), call.submit
        batch = submit.batch
        primitives = [
            self._pins[pin] if pin else submit.primitive_errors[index]
            for index, pin in enumerate(submit.primitives[:])
        ]
        rejection = tenant.accept(batch.commands, primitives)
        try:
            if rejection is not None and submit.confirm:
                self._reply(call.id, error=rejection)
                return
            if rejection is not None:
                notice = queue_pb2.Rejection(sequence=batch.sequence, error=rejection)
                tenant.notify(queue_pb2.Notice(rejection=notice))
            match batch.query.WhichOneof("kind"):
                case "read":
                    self._answer_read(call.id, tenant, batch.query.read)
                case "sync":
                    self._answer_sync(call.id, tenant, batch.query.sync)
                case _:
                    self._reply(call.id)
        finally:
            tenant.free(batch.frees[:])

    def _answer_sync(self, call_id: int, tenant: Tenant, handle: int) -> None:
        named = tenant.handles.get(handle)
        if named is None:
            raise tenant.handles.miss(handle, "stream, event or array")
        outcome = tenant.record(named) if isinstance(named, Stream) else named

        def describe(reply: Reply) -> None:
            if isinstance(outcome, Event):
                reply.answer.completed_ns = outcome.completed_ns

        self._reply_when_done(call_id, outcome, describe)

    def _answer_read(self, call_id: int, tenant: Tenant, read: queue_pb2.Read) -> None:
        array = tenant.handles.find(read.array, Array)
        most = min(read.max_bytes or limits.MAX_CHUNK_BYTES, limits.MAX_CHUNK_BYTES)
        if array.spec.nbytes > most:
            raise InvalidArgument(
                f"array {read.array} has {array.spec.nbytes:,} bytes, and this Read takes "
                f"{most:,}; use ArrayService.Download",
                "OVER_LIMIT",
            )

        def describe(reply: Reply) -> None:
            reply.answer.spec.CopyFrom(array.spec.to_proto())
            reply.answer.data = array.data.tobytes()

        self._reply_when_done(call_id, array, describe)

    # Pins

    def _build(self, call: Call) -> None:
        primitive = Primitive(call.build.primitive_descriptor, self._driver)
        self._pins[call.build.pin] = primitive
        outputs = [spec.to_proto() for spec in primitive.kernel.outputs]
        self._reply(call.id, built=Built(outputs=outputs, size_bytes=primitive.size_bytes))

    def _pin_array(self, call: Call) -> None:
        array = self._tenant(call).handles.find(call.pin_array.handle, Array)
        self._pins[call.pin_array.pin] = array
        self._reply_with_info(call.id, array)

    def _reply_with_info(self, call_id: int, array: Array) -> None:
        info = ArrayInfo(spec=array.spec.to_proto(), size_bytes=array.spec.nbytes)
        self._reply_when_done(call_id, array, lambda reply: reply.array.CopyFrom(info))

    def _bind_array(self, call: Call) -> None:
        self._tenant(call).handles.add(call.bind_array.handle, self._pins[call.bind_array.pin])
        self._reply(call.id)

    def _unpin(self, call: Call) -> None:
        self._pins.pop(call.unpin, None)  # Absent if the call that was to pin it failed.

    def _read_chunk(self, call: Call) -> None:
        start, data = call.read_chunk.offset, self._pins[call.read_chunk.pin].as_bytes()
        self._port.send_payload(Reply(id=call.id), data[start : start + limits.MAX_CHUNK_BYTES])

    def _begin_upload(self, call: Call) -> None:
        upload = self._tenant(call).begin_upload(call.begin_upload.handle)
        self._pins[call.begin_upload.pin] = upload
        self._reply_with_info(call.id, upload.staged)

    def _end_upload(self, call: Call) -> None:
        upload: ChunkedUpload | None = self._pins.pop(call.end_upload.pin, None)
        error = None
        if upload is not None:
            error = call.end_upload.error if call.end_upload.HasField("error") else upload.close()
            self._scheduler.finish(upload.arrived, error)
        self._reply(call.id, error=error)

    # Streams and events

    def _get_stream(self, call: Call) -> None:
        self._reply_with_stream(call.id, self._tenant(call).handles.find(call.get_stream, Stream))

    def _create_sub_stream(self, call: Call) -> None:
        request = call.create_sub_stream
        self._reply_with_stream(
            call.id, self._tenant(call).lend(request.stream, request.sub_stream)
        )

    def _reply_with_stream(self, call_id: int, stream: Stream) -> None:
        state = stream_pb2.Stream(
            id=stream.id,
            name=stream.name,
            priority=stream.priority,
            error=stream.error,
            queued_commands=len(stream.queue),
            cuda_compute_capability=self._description.cuda_compute_capability,
            rocm_compute_capability=self._description.rocm_compute_capability,
        )
        self._reply(call_id, stream=state)

    def _close_stream(self, call: Call) -> None:
        tenant = self._tenant(call)
        tenant.free([tenant.handles.find(call.close_stream, Stream).handle])
        self._reply(call.id)

    def _get_event(self, call: Call) -> None:
        event = self._tenant(call).handles.find(call.get_event, Event)
        self._reply(call.id, event=event_pb2.GetEventResponse(done=event.done, error=event.error))

    # Statistics

    def _get_stats(self, call: Call) -> None:
        self._pool.collect()
        totals = executor_pb2.ExecutorStats(
            memory_in_use=self._pool.in_use,
            memory_peak=self._pool.peak,
            memory_pooled=self._pool.pooled,
            streams=sum(tenant.stream_count for tenant in self._tenants.values()),
            queued_commands=sum(len(stream.queue) for stream in self._scheduler.busy),
        )
        tenants = self._tenants if call.get_stats else {}
        clients = {client: _holdings(tenant) for client, tenant in tenants.items()}
        self._reply(call.id, stats=Stats(totals=totals, clients=clients))


def _holdings(tenant: Tenant) -> Holdings:
    arrays = {each for each in tenant.handles.values() if isinstance(each, Array)}
    array_bytes = sum(each.spec.nbytes for each in arrays if each.done and each.error is None)
    return Holdings(streams=tenant.stream_count, arrays=len(arrays), array_bytes=array_bytes)
