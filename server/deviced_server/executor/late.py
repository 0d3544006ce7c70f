"""Commands whose results have no known shape until they run: models, and ops on their outputs."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from deviced.common.errors import ResourceExhausted
from deviced.common.ops import Op, Placement
from deviced.common.ops.late import LateOp
from deviced.common.spec import UNKNOWN, Spec
from deviced_server.backends.driver import Kernel
from deviced_server.executor.account import Account
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.work import Array, Launch

# The scheduler's, for a thread that needs memory which could not be foreseen.
Lock = AbstractContextManager[None]

_SHAPES_REMEMBERED = 32


class Rest(NamedTuple):
    """What is left of a run, once its results' specs are known."""

    take_memory: Callable[[Account], None]
    finish: Callable[[], None]


class LateLaunch(Launch):
    """Its kernel gets the launch itself, gives the results their specs, and returns the `Rest`.

    If memory is short then, the launch waits for it like any other, and runs a second time.
    """

    __slots__ = ("_account", "_lock", "_rest", "is_unfinished")

    def __init__(self, lock: Lock, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_unfinished = False
        self._lock = lock

    @property
    def bytes_needed(self) -> int:
        return sum(each.spec.nbytes for each in self.results)

    def _take_memory(self, account: Account) -> None:
        self._account = account
        if hasattr(self, "_rest"):
            self._rest.take_memory(account)

    def compute(self) -> None:
        if not self.is_unfinished:
            self._rest: Rest = self.kernel.compute(self)
            try:
                with self._lock:
                    self.take_memory(self._account)
            except (ResourceExhausted, MemoryError):
                self.is_unfinished = True
                return
        self.is_unfinished = False
        self._rest.finish()


class LatePrimitive(Primitive):
    def __init__(
        self,
        name: str,
        operands: Sequence[Any],
        results: int,
        begin: Callable[[Any], Rest],
        lock: Lock,
    ) -> None:
        super().__init__(name, tuple(operands), Kernel((UNKNOWN,) * results, begin, Placement.OUT))
        self.new_launch = functools.partial(LateLaunch, lock)

    def accepts(self, specs: list[Spec]) -> bool:
        return len(specs) == len(self._array_specs)


def late_op(op: LateOp, build: Callable[[Op], Primitive], lock: Lock) -> Primitive:
    built = functools.lru_cache(_SHAPES_REMEMBERED)(build)

    def begin(launch: LateLaunch) -> Rest:
        given = [each.spec if type(each) is Array else type(each) for each in launch.arguments]
        primitive = built(op.on(given))
        for result, spec in zip(launch.results, primitive.outputs, strict=True):
            result.spec = spec
        actual = primitive.new_launch(
            primitive.kernel, launch.needs, launch.arguments, launch.results
        )
        return Rest(actual.take_memory, actual.compute)

    return LatePrimitive(op.name, op.operands, len(op.outputs), begin, lock)
