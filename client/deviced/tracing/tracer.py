"""The stand-ins that a traced function computes with."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from deviced.common.errors import Unimplemented
from deviced.common.ops import Operand, arithmetic
from deviced.common.spec import Spec
from deviced.common.values import NUMBERS
from deviced.habits.base import FIX_IT_EARLY, unsupported
from deviced.habits.methods import Habits
from deviced.tracing.aliasing import Alias

if TYPE_CHECKING:
    from deviced.tracing.recording import Recording


class Tracer(Habits):
    __slots__ = ("_alias", "_id", "_recording", "_spec")

    _RANK = 2

    def __init__(
        self, recording: "Recording", number: int, spec: Spec, alias: Alias | None
    ) -> None:
        """Without an alias it stands for a NumPy scalar, which is immutable."""
        self._recording = recording
        self._id = number
        self._spec = spec
        self._alias = alias

    def __repr__(self) -> str:
        return f"<traced {self._spec}>"

    def __bool__(self) -> NoReturn:
        raise self._has_no_value("branch on", f"use np.where, or {FIX_IT_EARLY}")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        advice = "leave out np.asarray, join with np.stack, and pass a table to index as an operand"
        raise self._has_no_value("make a NumPy array of", advice)

    def __index__(self) -> NoReturn:
        raise self._has_no_value("make an integer of", FIX_IT_EARLY)

    def __float__(self) -> NoReturn:
        raise self._has_no_value(
            "make a number of", f"use NumPy in place of math, or {FIX_IT_EARLY}"
        )

    __int__ = __index__
    __complex__ = __round__ = item = tolist = __float__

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

    @property
    def _is_scalar(self) -> bool:
        return self._alias is None

    def _overwrite(self, result: Any, /) -> Any:
        """Every name for this tracer sees the change. Its views would too, so they go stale."""
        if self._alias is None:
            raise unsupported("out= with a scalar")
        self._recording.id_of(self)
        self._id, self._alias = self._recording.id_of(result), self._alias.changed()
        return self

    _update = _overwrite

    def _as_view_of(self, base: Any) -> Any:
        if self.ndim and isinstance(base, Tracer) and base._alias:
            self._alias = base._alias.view(base.shape)
        return self

    def _check_fresh(self) -> None:
        if self._alias and self._alias.changes and self._alias.is_stale():
            what = "using an array after another over the same elements was changed in place"
            raise unsupported(what, "write `a = a + b` for `a += b`")


class TracedNumber(Tracer):
    """A Python number that is given at each run. Among its own kind, it stays one."""

    __slots__ = ("_type",)

    def __init__(self, recording: "Recording", number: int, kind: type) -> None:
        super().__init__(recording, number, Spec((), kind), None)
        self._type = kind

    def __repr__(self) -> str:
        return f"<traced {self._type.__name__}>"

    def __hash__(self) -> NoReturn:
        raise self._has_no_value("look up", FIX_IT_EARLY)

    @property
    def real(self) -> Any:
        return self._recording.calculate("real", (self,))

    @property
    def imag(self) -> Any:
        return self._recording.calculate("imag", (self,))

    def conjugate(self) -> Any:
        return self._recording.calculate("conjugate", (self,))

    @property
    def _is_number(self) -> bool:
        return True


def tracer_for(
    recording: "Recording", number: int, kind: Operand, is_scalar: bool = False
) -> Tracer:
    if isinstance(kind, Spec):
        return Tracer(recording, number, kind, None if is_scalar else Alias([]))
    return TracedNumber(recording, number, kind)


def _operator(name: str, method: str, order: int = 1) -> Callable[..., Any]:
    def operate(self: TracedNumber, *others: Any) -> Any:
        if all(type(each) in (*NUMBERS, TracedNumber) for each in others):
            return self._recording.calculate(name, (self, *others)[::order])
        return getattr(Tracer, method)(self, *others)

    return operate


for _name in (*arithmetic.UNARY, *arithmetic.BINARY, *arithmetic.COMPARISONS):
    _stem = _name.rstrip("_")
    setattr(TracedNumber, f"__{_stem}__", _operator(_name, f"__{_stem}__"))
    if _name in arithmetic.BINARY:
        setattr(TracedNumber, f"__r{_stem}__", _operator(_name, f"__r{_stem}__", order=-1))
        setattr(TracedNumber, f"__i{_stem}__", _operator(_name, f"__{_stem}__"))
