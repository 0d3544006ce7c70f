"""Answers a batch's query, now or when what it waits for is done."""

from functools import partial

from deviced.common import limits
from deviced.common.errors import InvalidArgument
from deviced.v1.queue_pb2 import Answer, AttachResponse, Batch
from deviced_server.executor.link_pb2 import Reply
from deviced_server.executor.port import Port
from deviced_server.executor.scheduler import Scheduler
from deviced_server.executor.sharing import Copier, Region
from deviced_server.executor.stream import Stream
from deviced_server.executor.tenant import Tenant
from deviced_server.executor.work import Array, Event, Outcome

# What a query asks for once its outcome is done.
_NOTHING, _TIME, _BYTES, _BYTES_AND_SPEC = range(4)


class Queries:
    def __init__(self, port: Port, scheduler: Scheduler, copier: Copier, is_host: bool) -> None:
        self._is_host = is_host
        self._copier = copier
        self._port = port
        self._scheduler = scheduler

    def answer(self, tenant: Tenant, batch: Batch, call_id: int, is_attached: bool) -> None:
        query = batch.query
        read = query.read
        outcome: Outcome
        match query.WhichOneof("kind"):
            case "read" if read.region:
                array = tenant.handles.find(read.array, Array)
                region = tenant.handles.find(read.region, Region)
                outcome, wanted = self._copier.read_into(region, array), _NOTHING
            case "read":
                most = read.max_bytes
                array = _readable(tenant, read.array, most)
                outcome = array if self._is_host else self._copier.fetch(array)
                wanted = _BYTES if most else _BYTES_AND_SPEC
            case "sync":
                outcome, wanted = _awaitable(tenant, query.sync), _TIME
            case _:  # The server sees to a copy itself.
                self._port.post(Reply(), call_id)
                return
        reply = partial(self._reply, outcome, wanted, batch.sequence, call_id, is_attached)
        self._scheduler.when_done(outcome, reply)

    def _reply(
        self, outcome: Outcome, wanted: int, sequence: int, call_id: int, is_attached: bool
    ) -> None:
        if outcome.error is not None:
            self._port.post(Reply(error=outcome.error), call_id)
        elif is_attached:
            response = AttachResponse()
            _fill(response.notices.add().answer, outcome, wanted, sequence)
            self._port.post_payload(response.SerializeToString(), call_id)
        else:
            reply = Reply()
            _fill(reply.answer, outcome, wanted, sequence)
            self._port.post(reply, call_id)


def _readable(tenant: Tenant, handle: int, max_bytes: int) -> Array:
    array = tenant.handles.find(handle, Array)
    most = limits.read_bytes(max_bytes)
    if array.spec.nbytes > most:
        raise InvalidArgument(
            f"array {handle} has {array.spec.nbytes:,} bytes, and this Read takes {most:,}; "
            "use ArrayService.Download",
            "OVER_LIMIT",
        )
    return array


def _awaitable(tenant: Tenant, handle: int) -> Outcome:
    named = tenant.handles.get(handle)
    if not isinstance(named, Stream | Outcome):
        raise tenant.handles.miss(handle, "stream, event or array")
    return tenant.record(named) if isinstance(named, Stream) else named


def _fill(answer: Answer, outcome: Outcome, wanted: int, sequence: int) -> None:
    answer.sequence = sequence
    if isinstance(outcome, Event) and wanted == _TIME:
        answer.completed_ns = outcome.completed_ns
    elif isinstance(outcome, Array) and wanted != _TIME:
        answer.data = outcome.data.tobytes()  # type: ignore[union-attr]
        if wanted == _BYTES_AND_SPEC:
            answer.spec.CopyFrom(outcome.spec.to_proto())
