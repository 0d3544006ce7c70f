"""Commands whose results have no known shape until they run: models, and ops on their outputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from deviced.common.ops import Op, Placement
from deviced.common.ops.late import LateOp
from deviced.common.spec import UNKNOWN, Spec
from deviced_server.backends.driver import Kernel
from deviced_server.executor.memory import MemoryPool
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.work import Array, Launch

# Calls a function with the memory pool, from a thread that is running a command.
WithPool = Callable[[Callable[[MemoryPool], None]], None]

_SHAPES_REMEMBERED = 32


class LateLaunch(Launch):
    """Its kernel gets the Arrays themselves, and gives the results their specs and memory."""

    __slots__ = ()

    def _take_memory(self, pool: MemoryPool) -> None:
        pass

    def compute(self) -> None:
        self.kernel.compute(self)


class LatePrimitive(Primitive):
    def __init__(
        self, name: str, operands: Sequence[Any], results: int, compute: Callable[[Any], None]
    ) -> None:
        super().__init__(
            name, tuple(operands), Kernel((UNKNOWN,) * results, compute, Placement.OUT)
        )
        self.new_launch = LateLaunch

    def accepts(self, specs: list[Spec]) -> bool:
        return len(specs) == len(self._array_specs)


def late_op(op: LateOp, build: Callable[[Op], Primitive], with_pool: WithPool) -> Primitive:
    built = functools.lru_cache(_SHAPES_REMEMBERED)(build)

    def compute(launch: Launch) -> None:
        given = [each.spec if type(each) is Array else type(each) for each in launch.arguments]
        primitive = built(op.on(given))
        for result, spec in zip(launch.results, primitive.outputs, strict=True):
            result.spec = spec
        actual = primitive.new_launch(
            primitive.kernel, launch.needs, launch.arguments, launch.results
        )
        with_pool(actual.take_memory)
        launch.keep = actual  # An accelerator may still be using its workspace.
        actual.compute()

    return LatePrimitive(op.name, op.operands, len(op.outputs), compute)
