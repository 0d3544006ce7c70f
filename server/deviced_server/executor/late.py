"""Commands whose results have no known shape until they run: models, and ops on their outputs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from deviced.common.errors import InvalidArgument, ResourceExhausted
from deviced.common.ops import Op, Placement
from deviced.common.ops.late import LateOp
from deviced.common.spec import UNKNOWN, Spec
from deviced_server.backends.driver import Routine
from deviced_server.executor.account import Account
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.work import Array, Launch

# The scheduler's, for a thread that needs memory which could not be foreseen.
Lock = AbstractContextManager[None]

_SHAPES_REMEMBERED = 32


class _Postponed(Exception):
    pass


class LateLaunch(Launch):
    """Its routine gets the launch itself, and calls `reserve` once it knows the results' specs."""

    __slots__ = ("_account", "_lock", "_take", "is_unfinished")

    def __init__(self, lock: Lock, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_unfinished = False
        self._lock = lock
        self._take: Callable[[Account], None] | None = None

    @property
    def bytes_needed(self) -> int:
        return sum(each.spec.nbytes for each in self.results)

    def reserve(self, specs: Iterable[Spec], take_memory: Callable[[Account], None]) -> None:
        """If memory is short, the launch waits for it like any other, and then starts again."""
        for result, spec in zip(self.results, specs, strict=True):
            if result.spec not in (UNKNOWN, spec):  # Later commands may rely on it by now.
                message = f"the model had to run again, and its {result.spec} became {spec}"
                raise InvalidArgument(message, "MODEL_FAILED")
            result.spec = spec
        try:
            with self._lock:
                self.drop_memory()
                self._take = take_memory
                self.take_memory(self._account)
        except (ResourceExhausted, MemoryError):
            raise _Postponed from None

    def _take_memory(self, account: Account) -> None:
        self._account = account
        if self._take:
            self._take(account)

    def compute(self) -> None:
        self.is_unfinished = False
        try:
            self.routine.compute(self)
        except _Postponed:
            self.is_unfinished = True


class LatePrimitive(Primitive):
    def __init__(
        self,
        name: str,
        operands: Sequence[Any],
        results: int,
        run: Callable[[Any], None],
        lock: Lock,
    ) -> None:
        super().__init__(name, tuple(operands), Routine((UNKNOWN,) * results, run, Placement.OUT))
        self.new_launch = functools.partial(LateLaunch, lock)

    def accepts(self, specs: list[Spec]) -> bool:
        return len(specs) == len(self._array_specs)


def late_op(op: LateOp, build: Callable[[Op], Primitive], lock: Lock) -> Primitive:
    built = functools.lru_cache(_SHAPES_REMEMBERED)(build)

    def run(launch: LateLaunch) -> None:
        given = [each.spec if type(each) is Array else type(each) for each in launch.arguments]
        primitive = built(op.on(given))
        actual = primitive.new_launch(
            primitive.routine, launch.needs, launch.arguments, launch.results
        )
        launch.reserve(primitive.outputs, actual.take_memory)
        actual.compute()

    return LatePrimitive(op.name, op.operands, len(op.outputs), run, lock)
