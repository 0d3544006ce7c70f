"""Answers the calls that compile or plan, on threads beside the executor's streams."""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from deviced.common import limits
from deviced.common.ops import Op
from deviced.common.ops.late import LateOp
from deviced.v1.fusion_pb2 import ExplainResponse
from deviced.v1.primitive_pb2 import GraphDescriptor, PrimitiveDescriptor
from deviced_server.backends.driver import Driver
from deviced_server.executor import link_pb2 as pb
from deviced_server.executor.account import Account
from deviced_server.executor.handles import Analyses
from deviced_server.executor.late import late_op
from deviced_server.executor.link_pb2 import Reply
from deviced_server.executor.models import primitive as models
from deviced_server.executor.models.runner import Runner
from deviced_server.executor.port import Caller, Port
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.process import yield_to_requests
from deviced_server.executor.sandbox import Sandbox
from deviced_server.executor.scheduler import Scheduler
from deviced_server.executor.stream import Stream
from deviced_server.executor.tenant import Tenant
from deviced_server.executor.work import describe_failure

if TYPE_CHECKING:
    from deviced_server.executor.builder import Builder
    from deviced_server.executor.graphs import LoadedGraph

T = TypeVar("T")

# A larger graph is compiled by a child process, whose start then costs less than its planning.
_MOST_INSTRUCTIONS_IN_PROCESS = 400
# Of the builds that leave the interpreter free. Sharing the cores, none waits for another's end.
_MOST_AT_ONCE = 12
_BYTES_PER_INSTRUCTION = 1024  # With an analysis or two of it.


class Builds:
    """Call it with the scheduler's lock. The compiler is loaded with the first call."""

    def __init__(self, port: Port, scheduler: Scheduler, driver: Driver, opening: pb.Open) -> None:
        self._port, self._scheduler = port, scheduler
        self._driver, self._opening = driver, opening
        # Apart, so that a small graph never waits for a large one.
        self._threads = {
            False: ThreadPoolExecutor(
                1 if driver.is_host else _MOST_AT_ONCE, "builder", yield_to_requests
            ),
            True: ThreadPoolExecutor(_MOST_AT_ONCE, "builder", yield_to_requests),
        }
        self._runners = weakref.WeakValueDictionary[Account, Runner]()
        self._sandbox = Sandbox(port.staging) if opening.sandbox else None

    def build(
        self,
        caller: Caller,
        account: Account,
        descriptor: PrimitiveDescriptor,
        call: pb.Build,
        keep: Callable[[Primitive], Reply],
    ) -> Reply | None:
        """Returns the reply if it needs no compiling or loading, and else posts it when due."""

        def finish(built: tuple[Primitive, bool]) -> Reply:
            reply = keep(built[0])
            reply.built.from_disk = built[1]
            return reply

        def load_model() -> tuple[Primitive, bool]:
            device = self._opening.device
            with self._scheduler:
                runner = self._runners.setdefault(account, Runner(device, account))
            model = models.load(descriptor.model, call, device, runner, self._scheduler)
            return model, not call.is_new

        kind, is_large = descriptor.WhichOneof("kind"), _is_large(descriptor.graph)
        if kind == "late_op":
            return keep(
                late_op(LateOp.from_proto(descriptor.late_op), self._build_op, self._scheduler)
            )
        if kind in ("op", None) and (primitive := self._at_once(Op.from_proto(descriptor))):
            return keep(primitive)
        if kind == "model":
            self._start(caller, True, load_model, finish)
        else:
            self._start(
                caller,
                is_large,
                lambda: self._builder.build(descriptor, is_large, account.terms.key),
                finish,
            )
        return None

    def _at_once(self, op: Op) -> Primitive | None:
        kernel = self._driver.compile(op)
        return None if kernel is None else Primitive(op.name, op.operands, kernel)

    def _build_op(self, op: Op) -> Primitive:
        return self._at_once(op) or self._builder.build(op.proto, in_child=False, owner="")[0]

    def explain(self, caller: Caller, tenant: Tenant, wanted: pb.Explain) -> None:
        graph = GraphDescriptor.FromString(wanted.graph)

        def finish(explained: "tuple[LoadedGraph, ExplainResponse]") -> Reply | None:
            loaded, explanation = explained
            if not wanted.measure:
                return Reply(explanation=explanation)
            launch = self._builder.rehearsal(loaded, seconds := dict[int, float]())
            outcome = launch.results[0]

            def conclude() -> None:
                for number, best in seconds.items():
                    explanation.kernels[number].measured_seconds = best
                reply = (
                    Reply(error=outcome.error) if outcome.error else Reply(explanation=explanation)
                )
                self._port.post(reply, caller.call_id)

            self._scheduler.submit(Stream(tenant, 0), launch)
            self._scheduler.when_done(outcome, conclude)
            return None

        self._start(
            caller, _is_large(graph), lambda: self._builder.explain(graph, _is_large(graph)), finish
        )

    def new_analyses(self, caller: Caller, tenant: Tenant, wanted: pb.NewAnalyses) -> None:
        descriptor = GraphDescriptor.FromString(wanted.graph)
        capacity = wanted.capacity or limits.MAX_FUSION_ANALYSES
        limits.check_count("analyses", capacity, limits.MAX_FUSION_ANALYSES)
        count = len(descriptor.instructions)
        # The handle is taken at once, so that a free that comes meanwhile finds it.
        analyses = Analyses(
            tenant.account.claim(len(wanted.graph) + _BYTES_PER_INSTRUCTION * count)
        )
        tenant.handles.add(wanted.handle, analyses)

        def prepare() -> None:
            try:
                analyses.cache = self._builder.analyses(descriptor, capacity)
            except Exception:
                with self._scheduler:
                    if tenant.handles.get(wanted.handle) is analyses:
                        tenant.free([wanted.handle])
                raise

        self._start(caller, _is_large(descriptor), prepare, lambda _: Reply())

    @functools.cached_property
    def _builder(self) -> "Builder":
        from deviced_server.executor.builder import Builder

        return Builder(self._driver, self._opening, self._sandbox)

    def _start(
        self,
        caller: Caller,
        is_large: bool,
        work: Callable[[], T],
        finish: Callable[[T], Reply | None],
    ) -> None:
        """`work` runs without the scheduler's lock, and then `finish` with it."""

        def run() -> None:
            try:
                outcome = work()
                with self._scheduler:
                    if (reply := finish(outcome)) is not None:
                        self._port.post(reply, caller.call_id)
            except Exception as exception:
                self._port.post(Reply(error=describe_failure(exception)), caller.call_id)
                self._port.flush()

        self._threads[is_large].submit(run)


def _is_large(graph: GraphDescriptor) -> bool:
    return len(graph.instructions) > _MOST_INSTRUCTIONS_IN_PROCESS
