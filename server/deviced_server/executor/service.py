"""Answers the server's calls, one at a time, on the executor's main thread."""

import contextlib
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from deviced.common import limits
from deviced.common.errors import ResourceExhausted
from deviced.common.spec import UNKNOWN
from deviced.v1 import event_pb2, primitive_pb2, stream_pb2
from deviced.v1.queue_pb2 import Batch, Notice, Rejection
from deviced_server.backends import memory
from deviced_server.backends.driver import Driver
from deviced_server.executor import link_pb2 as pb
from deviced_server.executor import statistics
from deviced_server.executor.account import Account
from deviced_server.executor.builds import Builds
from deviced_server.executor.frames import ATTACHED_BATCH, PLAIN
from deviced_server.executor.link_pb2 import Reply
from deviced_server.executor.memory import MemoryPool
from deviced_server.executor.port import Caller, Port
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.queries import Queries
from deviced_server.executor.scheduler import Scheduler
from deviced_server.executor.sharing import Copier, Region, new_memfd
from deviced_server.executor.spans import Recorder
from deviced_server.executor.stream import Stream
from deviced_server.executor.tenant import Tenant
from deviced_server.executor.uploads import ChunkedUpload
from deviced_server.executor.work import Array, Event, Failure, Outcome, describe_failure

_FEW_COMMANDS = 16


class Service:
    """Each kind of Call has a method of its name. It returns the reply, or posts it when due."""

    def __init__(self, port: Port, driver: Driver, opening: pb.Open) -> None:
        device = opening.device
        self._port = port
        self._driver = driver
        self._description = device.description
        self._pool = MemoryPool(device.name, device.memory_limit, driver)
        # A source kernel's timeout must not run while the kernel waits behind other work.
        threads = 1 if opening.sandbox and not driver.is_host else driver.concurrency
        self._scheduler = Scheduler(self._pool, driver, threads, port.flush)
        self._scheduler.on_shortage = self._report_shortage
        self._copier = Copier(self._scheduler, self._pool)
        self._queries = Queries(port, self._scheduler, self._copier, driver.is_host)
        self._builds = Builds(port, self._scheduler, driver, opening)
        self._regions = weakref.WeakKeyDictionary[Region, Account]()
        self._accounts: dict[str, Account] = {}
        self._stream_refusal: Failure | None = None
        self._commands = 0
        self._tenants: dict[int, Tenant] = {}
        self._pins: dict[int, Any] = {}

    def serve(self) -> None:
        while True:
            kind, call_id, client, message, payload = self._port.read_frame()
            if kind == PLAIN:
                self._call(Caller(call_id, client), pb.Call.FromString(message))
            else:
                pins = memoryview(payload).cast("Q")
                batch, tenant = Batch.FromString(message), self._tenants[client]
                with self._scheduler:
                    started = time.monotonic()
                    self._submit(tenant, batch, pins, call_id, kind == ATTACHED_BATCH)
                    self._scheduler.admit()
                    tenant.charge(time.monotonic() - started)

    def _submit(
        self, tenant: Tenant, batch: Batch, pins: memoryview, call_id: int, is_attached: bool
    ) -> None:
        commands = batch.commands[:]
        self._commands += len(commands)
        rejection = tenant.accept(commands, list(map(self._pins.__getitem__, pins)))
        if rejection is not None and is_attached:
            tenant.notify(Notice(rejection=Rejection(sequence=batch.sequence, error=rejection)))
        elif rejection is not None:
            self._port.post(Reply(error=rejection), call_id)
            call_id = 0
        if len(commands) <= _FEW_COMMANDS:
            self._scheduler.admit()  # The client is likely waiting, and the frees can.
        if call_id:
            try:
                self._queries.answer(tenant, batch, call_id, is_attached)
            except Exception as exception:
                self._port.post(Reply(error=describe_failure(exception)), call_id)
            self._port.flush()
        tenant.free(batch.frees[:])

    def _call(self, caller: Caller, call: pb.Call) -> None:
        kind = str(call.WhichOneof("kind"))
        # Chunks move without the scheduler's lock, as their pin alone keeps their memory.
        with contextlib.nullcontext() if kind.endswith("_chunk") else self._scheduler:
            try:
                reply = getattr(self, f"_{kind}")(caller, getattr(call, kind))
            except Exception as exception:
                reply = Reply(error=describe_failure(exception))
            if reply is not None and caller.call_id:
                self._port.post(reply, caller.call_id)
        self._port.flush()  # Only the scheduler's block does so by itself.

    def _account(self, terms: pb.Terms) -> Account:
        if terms.key not in self._accounts:
            self._accounts[terms.key] = Account(self._pool, terms)
            self._scheduler.is_shared = len(self._accounts) > 1
        return self._accounts[terms.key]

    def _report_shortage(self, account: Account, is_own: bool) -> None:
        self._port.post(Reply(shortage=pb.Shortage(key=account.terms.key if is_own else None)))

    def _change_terms(self, caller: Caller, terms: pb.Terms) -> None:
        self._account(terms).agree(terms)

    def _refuse_streams(self, caller: Caller, refusal: Failure) -> None:
        self._stream_refusal = refusal if refusal.reason else None
        for tenant in self._tenants.values():
            tenant.stream_refusal = self._stream_refusal

    def _begin_lease(self, caller: Caller, terms: pb.Terms) -> None:
        tenant = Tenant(caller.client, self._account(terms), self._scheduler, self._port)
        tenant.stream_refusal = self._stream_refusal
        self._tenants[caller.client] = tenant

    def _end_lease(self, caller: Caller, reason: Failure) -> None:
        if tenant := self._tenants.pop(caller.client, None):
            tenant.end(reason)

    # Pins

    def _build(self, caller: Caller, build: pb.Build) -> Reply | None:
        descriptor = primitive_pb2.PrimitiveDescriptor.FromString(build.primitive_descriptor)
        account, keep = self._account(build.terms), partial(self._keep, build.pin)
        return self._builds.build(caller, account, descriptor, build, keep)

    def _keep(self, pin: int, primitive: Primitive) -> Reply:
        self._pins[pin] = primitive
        outputs = [spec.to_proto() for spec in primitive.outputs if spec is not UNKNOWN]
        return Reply(
            built=pb.Built(
                outputs=outputs,
                size_bytes=primitive.size_bytes,
                parameters=primitive.parameters,
                model_inputs=primitive.model_inputs,
                model_outputs=primitive.model_outputs,
            )
        )

    def _pin_failure(self, caller: Caller, pinned: pb.PinnedFailure) -> None:
        self._pins[pinned.pin] = pinned.error

    def _pin_array(self, caller: Caller, binding: pb.Binding) -> None:
        array = self._tenants[caller.client].handles.find(binding.handle, Array)
        self._pins[binding.pin] = array
        self._describe_when_done(caller, array)

    def _bind_array(self, caller: Caller, binding: pb.Binding) -> Reply:
        self._tenants[caller.client].handles.add(binding.handle, self._pins[binding.pin])
        return Reply()

    def _unpin(self, caller: Caller, pin: int) -> None:
        # It is absent if the call that was to pin it failed.
        if type(pinned := self._pins.pop(pin, None)) is Recorder:
            self._scheduler.recorders.remove(pinned)

    def _begin_upload(self, caller: Caller, binding: pb.Binding) -> None:
        upload = self._pins[binding.pin] = self._tenants[caller.client].begin_upload(binding.handle)
        self._describe_when_done(caller, upload.staged)

    def _write_chunk(self, caller: Caller, chunk: pb.Chunk) -> Reply:
        self._pins[chunk.pin].append(self._port.staging.slots[chunk.slot][: chunk.size])
        self._scheduler.last_progress = time.monotonic()
        return Reply()

    def _read_chunk(self, caller: Caller, chunk: pb.Chunk) -> Reply:
        slot = np.frombuffer(self._port.staging.slots[chunk.slot], np.uint8, chunk.size)
        memory.read(self._pins[chunk.pin].data, chunk.offset, slot)
        self._scheduler.last_progress = time.monotonic()
        return Reply()

    def _end_upload(self, caller: Caller, ending: pb.EndUpload) -> Reply:
        upload: ChunkedUpload | None = self._pins.pop(ending.pin, None)
        if upload is None:  # It never began.
            return Reply()
        error = ending.error if ending.HasField("error") else upload.close()
        self._scheduler.finish(upload.arrived, error)
        return Reply(error=error)

    def _describe_when_done(self, caller: Caller, array: Array) -> None:
        def describe() -> None:
            info = pb.ArrayInfo(
                spec=array.spec.to_proto(),
                size_bytes=array.spec.nbytes,
                client_can_write=array.allocation.client_can_write,
            )
            self._port.post(Reply(array=info), caller.call_id)

        self._when_done(caller, array, describe)

    def _when_done(self, caller: Caller, outcome: Outcome, reply: Callable[[], None]) -> None:
        def conclude() -> None:
            if outcome.error is None:
                reply()
            else:
                self._port.post(Reply(error=outcome.error), caller.call_id)

        self._scheduler.when_done(outcome, conclude)

    # Shared memory

    def _new_region(self, caller: Caller, wanted: pb.NewRegion) -> None:
        if wanted.size_bytes > self._pool.limit or len(self._regions) >= limits.MAX_REGIONS:
            raise ResourceExhausted(
                f"an executor has at most {limits.MAX_REGIONS:,} regions, each of at most its "
                f"{self._pool.limit:,} bytes",
                "OVER_LIMIT",
            )
        account = self._tenants[caller.client].account
        if account.terms.quotas.memory_bytes:  # A download's region is memory that no array counts.
            own = (region.nbytes for region, its in self._regions.items() if its is account)
            account.check("memory_bytes", sum(own) + wanted.size_bytes)
        region = Region(memfd := new_memfd(wanted.size_bytes))
        self._tenants[caller.client].handles.add(wanted.region, region)
        self._regions[region] = account
        self._port.post_memfd(memfd, caller.call_id)

    def _protect_array(self, caller: Caller, pin: int) -> None:
        sealing = self._copier.seal(self._pins[pin])
        self._when_done(caller, sealing, lambda: self._port.post(Reply(), caller.call_id))

    def _share_array(self, caller: Caller, pin: int) -> None:
        array = self._pins[pin]

        def send() -> None:
            self._port.post_memfd(array.allocation.sealed, caller.call_id)

        self._when_done(caller, self._copier.seal(array), send)

    # Streams and events

    def _get_stream(self, caller: Caller, handle: int) -> Reply:
        stream = self._tenants[caller.client].handles.find(handle, Stream)
        stream.queue_on(self._driver)
        return self._describe_stream(stream)

    def _create_sub_stream(self, caller: Caller, loan: pb.Loan) -> Reply:
        return self._describe_stream(
            self._tenants[caller.client].lend(loan.stream, loan.sub_stream)
        )

    def _close_stream(self, caller: Caller, handle: int) -> Reply:
        tenant = self._tenants[caller.client]
        tenant.free([tenant.handles.find(handle, Stream).handle])
        return Reply()

    def _get_event(self, caller: Caller, handle: int) -> Reply:
        event = self._tenants[caller.client].handles.find(handle, Event)
        return Reply(event=event_pb2.GetEventResponse(done=event.done, error=event.error))

    def _describe_stream(self, stream: Stream) -> Reply:
        state = stream_pb2.Stream(
            id=stream.id,
            name=stream.name,
            priority=stream.priority,
            error=stream.error,
            queued_commands=len(stream.queue),
            platform_handle=stream.device_queue.handle if stream.device_queue else None,
            cuda_compute_capability=self._description.cuda_compute_capability,
            rocm_compute_capability=self._description.rocm_compute_capability,
        )
        return Reply(stream=state)

    # Fusion

    def _explain(self, caller: Caller, wanted: pb.Explain) -> None:
        aside = Tenant(caller.client, self._account(wanted.terms), self._scheduler, self._port)
        self._builds.explain(caller, self._tenants.get(caller.client, aside), wanted)

    def _new_analyses(self, caller: Caller, wanted: pb.NewAnalyses) -> None:
        self._builds.new_analyses(caller, self._tenants[caller.client], wanted)

    def _get_analysis(self, caller: Caller, key: pb.AnalysisKey) -> Reply:
        cache = self._tenants[caller.client].handles.analyses(key.handle)
        return Reply(analysis=cache.get(*key.instructions))

    def _invalidate_analysis(self, caller: Caller, key: pb.AnalysisKey) -> Reply:
        self._tenants[caller.client].handles.analyses(key.handle).invalidate(*key.instructions)
        return Reply()

    def _clear_analyses(self, caller: Caller, handle: int) -> Reply:
        self._tenants[caller.client].handles.analyses(handle).clear()
        return Reply()

    def _get_analyses_stats(self, caller: Caller, handle: int) -> Reply:
        return Reply(analyses_stats=self._tenants[caller.client].handles.analyses(handle).stats())

    # Statistics

    def _take_spans(self, caller: Caller, wanted: pb.Recording) -> Reply:
        if wanted.pin not in self._pins:
            self._pins[wanted.pin] = Recorder(wanted.key if wanted.HasField("key") else None)
            self._scheduler.recorders.append(self._pins[wanted.pin])
        return Reply(spans=self._pins[wanted.pin].take())

    def _get_stats(self, caller: Caller, by_client: bool) -> Reply:
        accounts, tenants = self._accounts.values(), self._tenants.values()
        stats = statistics.gather(
            self._pool, accounts, self._scheduler.busy, tenants if by_client else ()
        )
        stats.totals.commands = self._commands
        return Reply(stats=stats)
