"""One lease inside an executor: checks its commands, and hands them to the scheduler."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence

from deviced.common import limits
from deviced.common.errors import Cancelled, Error, InvalidArgument, NotFound, ResourceExhausted
from deviced.common.shared_memory import lend
from deviced.common.spec import Spec
from deviced.v1 import queue_pb2
from deviced_server.executor import link_pb2
from deviced_server.executor.account import Account
from deviced_server.executor.handles import Handles, Refused
from deviced_server.executor.port import Port
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.scheduler import Scheduler
from deviced_server.executor.sharing import Adoption, Region
from deviced_server.executor.stream import Stream
from deviced_server.executor.uploads import ChunkedUpload, copying_upload, inline_upload
from deviced_server.executor.work import Array, Event, Failure, Marker, describe_failure

_WORK = ("run", "upload", "record", "wait")


class Tenant:
    """Every method needs the scheduler's lock."""

    def __init__(self, client: int, account: Account, scheduler: Scheduler, port: Port) -> None:
        self.handles = Handles()
        self.stream_count = 0
        self.client = client
        self.account = account
        self.busy_seconds = self.clock = 0.0
        self.stream_refusal: Failure | None = None
        self._scheduler = scheduler
        self._port = port
        self._is_host = account.is_host
        # Apart from the handles, because an array may be freed before its bytes have come.
        self._declared_uploads: dict[int, ChunkedUpload] = {}
        self._backlog = 0
        self._congested = False

    def accept(
        self, commands: Iterable[queue_pb2.Command], primitives: Sequence[Primitive | Failure]
    ) -> Failure | None:
        """Takes each command that is sound, and returns why the first other one was rejected."""
        first_rejection, account = None, self.account
        is_over = account.backlog > account.terms.quotas.queued_bytes > 0
        for command in commands:
            kind = command.WhichOneof("kind")
            try:
                if is_over and kind in _WORK:
                    account.check("queued_bytes", account.backlog)
                if kind == "run":
                    self._run(command.stream, command.run, primitives)
                elif kind == "create":
                    self._create_stream(command.stream, command.create)
                else:
                    self._apply(self.handles.find(command.stream, Stream), kind, command)
            except Exception as exception:
                error = describe_failure(exception)
                first_rejection = first_rejection or error
                self._reject(command, kind, error)
        return first_rejection

    def free(self, handles: Iterable[int]) -> None:
        for handle in handles:
            freed = self.handles.pop(handle, None)
            if type(freed) is Stream:
                for ended in freed.release():
                    self.handles.pop(ended, None)
                    self.stream_count -= 1
                    self.account.streams -= 1

    def record(self, stream: Stream) -> Event:
        event = Event()
        self._scheduler.submit(stream, Marker(results=[event]))
        return event

    def lend(self, lender: int, handle: int) -> Stream:
        stream = self.handles.find(lender, Stream)
        self._count_new_stream(handle)
        sub_stream = self.handles[handle] = stream.lend(handle)
        return sub_stream

    def begin_upload(self, handle: int) -> ChunkedUpload:
        if handle not in self._declared_uploads:
            raise NotFound(f"no chunked upload of array {handle} awaits bytes", "UNKNOWN_HANDLE")
        # Uploads that were declared earlier may begin later.
        earlier = itertools.takewhile(handle.__ne__, self._declared_uploads)
        wanted = sum(self._declared_uploads[each].staged.spec.nbytes for each in (*earlier, handle))
        upload, aside = self._declared_uploads.pop(handle), Stream(self, 0)
        if not self._scheduler.can_spare(self.account, wanted):
            # Memory taken ahead of its turn could be just what earlier work needs.
            self._scheduler.submit(aside, Marker([upload.turn]))
        self._scheduler.submit(aside, upload.reservation)
        return upload

    def end(self, reason: Failure) -> None:
        self.free(list(self.handles))
        self._declared_uploads.clear()
        for stream in [each for each in self._scheduler.busy if each.owner is self]:
            self._scheduler.fail(stream, reason)

    def charge(self, seconds: float) -> None:
        self.busy_seconds += seconds
        self.clock += seconds
        self.account.busy_seconds += seconds
        self.account.clock += seconds

    def add_backlog(self, weight: int) -> None:
        self.account.backlog += weight
        self._backlog += weight
        threshold = limits.MAX_BACKLOG_BYTES * (0.9 if self._congested else 1)
        if self._congested != (self._backlog > threshold):
            self._congested = not self._congested
            self._port.post(link_pb2.Reply(congested=self._congested), client=self.client)

    def report_failure(self, stream: int, error: Failure) -> None:
        if stream:
            failure = queue_pb2.StreamFailure(stream=stream, error=error)
            self.notify(queue_pb2.Notice(stream_failure=failure))

    def notify(self, notice: queue_pb2.Notice) -> None:
        self._port.post(link_pb2.Reply(notice=notice), client=self.client)

    def _run(self, on: int, run: queue_pb2.Run, primitives: Sequence[Primitive | Failure]) -> None:
        handles, index = self.handles, run.primitive
        if type(stream := handles.get(on)) is not Stream:
            raise handles.miss(on, "stream")
        if index >= len(primitives):
            message = f"a command runs primitive {index}, and its batch has {len(primitives)}"
            raise InvalidArgument(message, "BAD_COMMAND")
        if not isinstance(primitive := primitives[index], Primitive):
            raise Error.from_proto(primitive)
        launch = primitive.launch(run, handles, stream)
        outputs = run.outputs[:]
        if len(outputs) == 1 == len(launch.results):
            handles.add(outputs[0], launch.results[0])
        elif len(outputs) == len(set(outputs)) == len(launch.results):
            for handle in outputs:
                handles.check_new(handle)
            handles.update(zip(outputs, launch.results, strict=True))
        else:
            raise InvalidArgument(
                f"the primitive needs {len(launch.results)} distinct output handles, "
                f"and was given {outputs}",
                "BAD_COMMAND",
            )
        self._scheduler.submit(stream, launch)

    def _apply(self, stream: Stream, kind: str | None, command: queue_pb2.Command) -> None:
        match kind:
            case "upload":
                self._upload(stream, command.upload)
            case "record":
                self.handles.check_new(command.record)
                self.handles[command.record] = self.record(stream)
            case "wait":
                self._wait(stream, command.wait)
            case "set_name":
                limits.check_name("a stream's name", command.set_name)
                stream.name = command.set_name
            case "cancel":
                cause = command.cancel.cause
                message = "the stream was cancelled" + (f": {cause}" if cause else "")
                self._scheduler.fail(stream, Cancelled(message).to_proto())
            case "return_sub_stream":
                loan = command.return_sub_stream
                if self.handles.find(loan, Stream).lender is not stream:
                    message = f"stream {loan} was not lent by stream {command.stream}"
                    raise InvalidArgument(message, "NOT_A_LOAN")
                self.free([loan])
            case _:
                raise InvalidArgument("a command is empty", "BAD_COMMAND")

    def _upload(self, stream: Stream, upload: queue_pb2.Upload) -> None:
        self.handles.check_new(upload.array)
        if not upload.chunked and not upload.region:
            launch = inline_upload(upload.spec, upload.data, self._is_host)
        elif upload.data or (upload.chunked and upload.region):
            raise InvalidArgument("an upload has one of data, chunked and region", "BAD_COMMAND")
        elif upload.region:
            released = queue_pb2.Notice(
                region_release=queue_pb2.RegionRelease(region=upload.region)
            )
            region = self.handles.find(upload.region, Region)
            spec = Spec.from_proto(upload.spec)
            lent = lend(region.span(spec), self.notify, released)
            launch = Adoption(lent, spec) if self._is_host else copying_upload(lent, spec)
        elif upload.array in self._declared_uploads:
            raise InvalidArgument(f"array {upload.array} awaits its bytes already", "BAD_COMMAND")
        else:
            chunked = ChunkedUpload(Spec.from_proto(upload.spec), self.record(stream))
            self._declared_uploads[upload.array] = chunked
            launch = chunked.delivery()
        self.handles[upload.array] = launch.results[0]
        self._scheduler.submit(stream, launch)

    def _wait(self, stream: Stream, handle: int) -> None:
        awaited = self.handles.get(handle)
        if awaited is stream:
            raise InvalidArgument("a stream cannot wait for itself", "BAD_COMMAND")
        if isinstance(awaited, Stream):
            awaited = self.record(awaited)
        if not isinstance(awaited, Event):
            raise self.handles.miss(handle, "event or stream")
        self._scheduler.submit(stream, Marker([awaited]))

    def _create_stream(self, handle: int, settings: queue_pb2.NewStream) -> None:
        limits.check_name("a stream's name", settings.name)
        if self.stream_refusal is not None:
            raise Error.from_proto(self.stream_refusal)
        self._count_new_stream(handle)
        self.handles[handle] = Stream(self, handle, settings.name, settings.priority)

    def _count_new_stream(self, handle: int) -> None:
        self.handles.check_new(handle)
        if self.stream_count >= limits.MAX_STREAMS:
            raise ResourceExhausted(
                f"this lease has {self.stream_count:,} streams on this executor; close some",
                "OVER_LIMIT",
            )
        self.account.check("streams", self.account.streams + 1)
        self.stream_count += 1
        self.account.streams += 1

    def _reject(self, command: queue_pb2.Command, kind: str | None, error: Failure) -> None:
        """Rejected work fails its stream and its results, so that later work learns the cause."""
        stream = self.handles.get(command.stream)
        if kind == "create" and stream is None:
            self.report_failure(command.stream, error)
            with contextlib.suppress(Error):
                self.handles.add(command.stream, Refused(error))
        if kind not in _WORK:
            return
        results: list[Array | Event] = []
        for handle in (
            *command.run.outputs[: limits.MAX_OPERANDS],
            command.upload.array,
            command.record,
        ):
            with contextlib.suppress(Error):  # The handle itself may be what was wrong.
                self.handles.add(handle, result := Event() if kind == "record" else Array(_NOTHING))
                result.error = error
                results.append(result)
        # In its turn: the work before it is sound, and still runs.
        self._scheduler.finish(cause := Event(), error)
        on = stream if isinstance(stream, Stream) else Stream(self, 0)
        self._scheduler.submit(on, Marker([cause], results))


_NOTHING = Spec((0,), "bool")
