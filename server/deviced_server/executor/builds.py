"""Answers the calls that compile or plan, on threads beside the executor's streams."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from deviced.common import limits
from deviced.v1.fusion_pb2 import ExplainResponse
from deviced.v1.primitive_pb2 import GraphDescriptor, PrimitiveDescriptor
from deviced_server.backends.driver import Driver
from deviced_server.executor import link_pb2 as pb
from deviced_server.executor.account import Account
from deviced_server.executor.handles import Analyses
from deviced_server.executor.kinds import Kinds, Order, is_large
from deviced_server.executor.link_pb2 import Reply
from deviced_server.executor.port import Caller, Port
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.process import yield_to_requests
from deviced_server.executor.sandbox import Sandbox
from deviced_server.executor.scheduler import Scheduler
from deviced_server.executor.stream import Stream
from deviced_server.executor.tenant import Tenant
from deviced_server.executor.work import describe_failure

if TYPE_CHECKING:
    from deviced_server.executor.graphs import LoadedGraph

T = TypeVar("T")

# Of the builds that leave the interpreter free. Sharing the cores, none waits for another's end.
_MOST_AT_ONCE = 12
_BYTES_PER_INSTRUCTION = 1024  # With an analysis or two of it.


class Builds:
    """Call it with the scheduler's lock."""

    def __init__(self, port: Port, scheduler: Scheduler, driver: Driver, opening: pb.Open) -> None:
        self._port, self._scheduler = port, scheduler
        # Apart, so that a small graph never waits for a large one.
        self._threads = {
            False: ThreadPoolExecutor(
                1 if driver.is_host else _MOST_AT_ONCE, "builder", yield_to_requests
            ),
            True: ThreadPoolExecutor(_MOST_AT_ONCE, "builder", yield_to_requests),
        }
        sandbox = Sandbox(port.staging) if opening.sandbox else None
        self._kinds = Kinds(driver, opening, sandbox, scheduler)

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

        recipe = getattr(self._kinds, descriptor.WhichOneof("kind") or "op")
        if isinstance(built := recipe(Order(descriptor, account, call)), Primitive):
            return keep(built)
        self._start(caller, built.in_child, built.work, finish)
        return None

    def explain(self, caller: Caller, tenant: Tenant, wanted: pb.Explain) -> None:
        graph = GraphDescriptor.FromString(wanted.graph)

        def finish(explained: "tuple[LoadedGraph, ExplainResponse]") -> Reply | None:
            loaded, explanation = explained
            if not wanted.measure:
                return Reply(explanation=explanation)
            launch = self._kinds.builder.rehearsal(loaded, seconds := dict[int, float]())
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

        in_child = is_large(graph)
        self._start(caller, in_child, lambda: self._kinds.builder.explain(graph, in_child), finish)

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
                analyses.cache = self._kinds.builder.analyses(descriptor, capacity)
            except Exception:
                with self._scheduler:
                    if tenant.handles.get(wanted.handle) is analyses:
                        tenant.free([wanted.handle])
                raise

        self._start(caller, is_large(descriptor), prepare, lambda _: Reply())

    def _start(
        self,
        caller: Caller,
        in_child: bool,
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

        self._threads[in_child].submit(run)
