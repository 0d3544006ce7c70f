"""How each kind of primitive is built. A kind has a method, named as in PrimitiveDescriptor."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from deviced.common.graph import Graph
from deviced.common.kernel import Kernel
from deviced.common.ops import Op
from deviced.common.ops.late import LateOp
from deviced.v1.primitive_pb2 import GraphDescriptor, PrimitiveDescriptor
from deviced_server.backends.driver import Driver
from deviced_server.executor import link_pb2
from deviced_server.executor.account import Account
from deviced_server.executor.late import Lock, late_op
from deviced_server.executor.models.primitive import load_model
from deviced_server.executor.models.runner import Runner
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.sandbox import Sandbox

if TYPE_CHECKING:
    from deviced_server.executor.builder import Builder

# A larger graph is compiled by a child process, whose start then costs less than its planning.
_MOST_INSTRUCTIONS_IN_PROCESS = 400


class Order(NamedTuple):
    descriptor: PrimitiveDescriptor
    account: Account
    call: link_pb2.Build

    @property
    def private_key(self) -> bytes:
        """For the disk, where only ops are common to all identities."""
        encoded = self.descriptor.SerializeToString(deterministic=True)
        return f"{self.account.terms.key}\0".encode() + encoded


class Job(NamedTuple):
    """A build that needs a thread. It also returns whether its result came from the disk."""

    work: Callable[[], tuple[Primitive, bool]]
    in_child: bool = False


class Kinds:
    """Its methods need the scheduler's lock, and their jobs do not."""

    def __init__(
        self, driver: Driver, opening: link_pb2.Open, sandbox: Sandbox | None, lock: Lock
    ) -> None:
        self._driver, self._opening, self._sandbox, self._lock = driver, opening, sandbox, lock
        self._runners = weakref.WeakValueDictionary[Account, Runner]()

    @functools.cached_property
    def builder(self) -> "Builder":
        """The compiler is loaded with the first job that needs it."""
        from deviced_server.executor.builder import Builder

        return Builder(self._driver, self._opening, self._sandbox)

    def op(self, order: Order) -> Primitive | Job:
        return self._op(Op.from_proto(order.descriptor))

    def late_op(self, order: Order) -> Primitive:
        def build(op: Op) -> Primitive:
            return built.work()[0] if isinstance(built := self._op(op), Job) else built

        return late_op(LateOp.from_proto(order.descriptor.late_op), build, self._lock)

    def graph(self, order: Order) -> Job:
        in_child = is_large(graph := order.descriptor.graph)
        return Job(lambda: self.builder.graph(graph, order.private_key, in_child), in_child)

    def kernel(self, order: Order) -> Job:
        kernel = order.descriptor.kernel
        return Job(lambda: self.builder.kernel(Kernel.from_proto(kernel), order.private_key))

    def model(self, order: Order) -> Job:
        (descriptor, account, call), device = order, self._opening.device
        runner = self._runners[account] = self._runners.get(account) or Runner(device, account)
        load = functools.partial(load_model, descriptor.model, call, device, runner, self._lock)
        return Job(lambda: (load(), not call.is_new), in_child=True)

    def _op(self, op: Op) -> Primitive | Job:
        if routine := self._driver.compile(op):
            return Primitive(op.name, op.operands, routine)
        return Job(lambda: self.builder.graph(Graph.of_one(op).proto.graph, op.key, False, op.name))


def is_large(graph: GraphDescriptor) -> bool:
    return len(graph.instructions) > _MOST_INSTRUCTIONS_IN_PROCESS
