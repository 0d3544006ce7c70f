"""The stand-ins that a traced function computes with."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from deviced.common.errors import Unimplemented
from deviced.common.ops import Operand, arithmetic
from deviced.common.spec import Spec
from deviced.habits.base import FIX_IT_EARLY, NUMBERS, unsupported
from deviced.habits.methods import Habits

if TYPE_CHECKING:
    from deviced.tracing.recording import Recording


class Memory:
    """What an array shares with its views in NumPy. It counts the changes made in place."""

    __slots__ = ("changes",)

    def __init__(self) -> None:
        self.changes = 0


class Tracer(Habits):
    __slots__ = ("_changes", "_id", "_memory", "_recording", "_spec")

    _RANK = 2

    def __init__(
        self, recording: "Recording", number: int, spec: Spec, memory: Memory | None = None
    ) -> None:
        self._recording = recording
        self._id = number
        self._spec = spec
        self._memory = memory or Memory()
        self._changes = self._memory.changes

    def __repr__(self) -> str:
        return f"<traced {self._spec}>"

    def __bool__(self) -> NoReturn:
        raise self._has_no_value("branch on", f"use np.where, or {FIX_IT_EARLY}")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        advice = "leave out np.asarray, join with np.stack, and index a NumPy array with np.take"
        raise self._has_no_value("make a NumPy array of", advice)

    def __index__(self) -> NoReturn:
        raise self._has_no_value("make an integer of", FIX_IT_EARLY)

    def __float__(self) -> NoReturn:
        raise self._has_no_value(
            "make a number of", f"use NumPy in place of math, or {FIX_IT_EARLY}"
        )

    __int__, __complex__, item, tolist = __index__, __float__, __float__, __float__

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise self._has_no_value("pickle", "return it from the function")

    def _has_no_value(self, action: str, advice: str) -> Unimplemented:
        message = f"cannot {action} {self!r}, as it has no value until the graph runs; {advice}"
        return Unimplemented(message, "TRACED_VALUE")

    def _run(self, name: str, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        return self._recording.run(name, operands, attributes)

    def _overwrite(self, result: Any, /) -> Any:
        """Every name for this tracer sees the change. Its views would too, so they go stale."""
        self._recording.id_of(self)
        self._id = self._recording.id_of(result)
        self._changes = self._memory.changes = self._changes + 1
        return self

    _update = _overwrite

    def _check_fresh(self) -> None:
        if self._changes != self._memory.changes:
            what = "using an array after a view of it, or its base, was changed in place"
            raise unsupported(what, "write `a = a + b` for `a += b`")


class TracedNumber(Tracer):
    """A Python number that is given at each run. Among its own kind, it stays one."""

    __slots__ = ("_type",)

    def __init__(self, recording: "Recording", number: int, kind: type) -> None:
        super().__init__(recording, number, Spec((), kind))
        self._type = kind

    def __repr__(self) -> str:
        return f"<traced {self._type.__name__}>"

    def __pos__(self) -> Any:
        return self

    @property
    def _is_number(self) -> bool:
        return True


def tracer_for(recording: "Recording", number: int, kind: Operand) -> Tracer:
    if isinstance(kind, Spec):
        return Tracer(recording, number, kind)
    return TracedNumber(recording, number, kind)


def _operator(name: str, method: str, order: int = 1) -> Callable[..., Any]:
    def operate(self: TracedNumber, *others: Any) -> Any:
        if all(type(each) in (*NUMBERS, TracedNumber) for each in others):
            return self._recording.calculate(name, (self, *others)[::order])
        return getattr(Tracer, method)(self, *others)

    return operate


for _name in arithmetic.UNARY + arithmetic.BINARY:
    setattr(TracedNumber, f"__{_name}__", _operator(_name, f"__{_name}__"))
for _name in arithmetic.BINARY:
    setattr(TracedNumber, f"__r{_name}__", _operator(_name, f"__r{_name}__", order=-1))
    setattr(TracedNumber, f"__i{_name}__", getattr(TracedNumber, f"__{_name}__"))
