"""Answers a batch's query, now or when what it waits for is done."""

from collections.abc import Callable
from functools import partial

from deviced.common import limits
from deviced.common.errors import Error, InvalidArgument
from deviced.common.spec import UNKNOWN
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
        reply = partial(self._reply, batch.sequence, call_id, is_attached)
        match query.WhichOneof("kind"):
            case "read":
                read = query.read
                array = tenant.handles.find(read.array, Array)
                region = tenant.handles.find(read.region, Region) if read.region else None
                if array.spec is UNKNOWN:
                    self._scheduler.when_done(
                        array, partial(self._read, array, region, read.max_bytes, reply)
                    )
                else:
                    self._read(array, region, read.max_bytes, reply)
            case "sync":
                outcome = _awaitable(tenant, query.sync)
                self._scheduler.when_done(outcome, partial(reply, outcome, _TIME))
            case _:  # The server sees to a copy itself.
                self._port.post(Reply(), call_id)

    def _read(
        self,
        array: Array,
        region: Region | None,
        max_bytes: int,
        reply: Callable[[Outcome, int], None],
    ) -> None:
        outcome: Outcome = array
        wanted = _NOTHING if region else _BYTES if max_bytes else _BYTES_AND_SPEC
        try:
            if array.error is None and region:
                outcome = self._copier.read_into(region, array)
            elif array.error is None:
                _check_readable(array, max_bytes)
                outcome = array if self._is_host else self._copier.fetch(array)
        except Error as error:
            self._scheduler.finish(outcome := Event(), error.to_proto())
        self._scheduler.when_done(outcome, partial(reply, outcome, wanted))

    def _reply(
        self, sequence: int, call_id: int, is_attached: bool, outcome: Outcome, wanted: int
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


def _check_readable(array: Array, max_bytes: int) -> None:
    if array.spec.nbytes > (most := limits.read_bytes(max_bytes)):
        raise InvalidArgument(
            f"the array has {array.spec.nbytes:,} bytes, and this Read takes {most:,}; "
            "use ArrayService.Download",
            "OVER_LIMIT",
        )


def _awaitable(tenant: Tenant, handle: int) -> Outcome:
    named = tenant.handles.get(handle)
    if not isinstance(named, Stream | Outcome):
        raise tenant.handles.miss(handle, "stream, event or array")
    return tenant.record(named) if isinstance(named, Stream) else named


def _fill(answer: Answer, outcome: Outcome, wanted: int, sequence: int) -> None:
    answer.sequence = sequence
    if isinstance(outcome, Event) and wanted == _TIME:
        answer.completed_ns = outcome.completed_ns
    elif isinstance(outcome, Array):
        if wanted != _TIME:
            answer.data = outcome.data.tobytes()  # type: ignore[union-attr]
        if wanted != _BYTES:
            answer.spec.CopyFrom(outcome.spec.to_proto())
