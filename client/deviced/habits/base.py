"""What the habits need of a value, and the one way in which they run an op."""

from typing import Any, ClassVar

import numpy as np

from deviced.common.errors import InvalidArgument, Unimplemented
from deviced.common.spec import Spec
from deviced.common.values import NUMBERS

FIX_IT_EARLY = "to fix a traced function's argument while tracing, pass it by keyword"


class OnDevice:
    """An array whose values are elsewhere, or do not exist yet."""

    __slots__ = ()

    # Of an op's operands, the one of the highest rank runs it.
    _RANK: ClassVar[int]
    _spec: Spec

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def size(self) -> int:
        return self._spec.size

    @property
    def itemsize(self) -> int:
        return self._spec.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    @property
    def _is_number(self) -> bool:
        """Whether it stands for a Python number, which takes the precision of arrays beside it."""
        return False

    @property
    def _is_scalar(self) -> bool:
        """Whether NumPy would have a scalar here, on which `+=` makes a new one of any type."""
        return not self.ndim

    def _as_view_of(self, base: Any) -> Any:
        """Notes that in NumPy this would share the memory of `base`, and returns it."""
        return self

    def _run(self, name: str, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _overwrite(self, result: Any, /) -> Any:
        """Returns what `out=self` gives, where `result` has this array's shape and type."""
        raise unsupported("out=", "Arrays are immutable, so use the result")


def leader_of(operands: tuple[Any, ...]) -> OnDevice:
    leader = None
    for each in operands:
        if isinstance(each, OnDevice) and (leader is None or each._RANK > leader._RANK):
            leader = each
    if leader is None:
        raise unsupported("an Array or a traced value in this place of this function")
    return leader


def run(name: str, /, *operands: Any, **attributes: Any) -> Any:
    try:
        return leader_of(operands)._run(name, operands, attributes)
    except InvalidArgument:
        check_fixed(name, *attributes.values())
        raise


def check_fixed(name: str, *arguments: Any) -> None:
    """Refuses device values where NumPy would download them to make a shape."""
    if _is_on_device(arguments):
        what = f"{name} with an axis, a size or a bound on the device"
        raise unsupported(what, FIX_IT_EARLY) from None


def _is_on_device(attribute: Any) -> bool:
    if isinstance(attribute, slice):
        attribute = (attribute.start, attribute.stop, attribute.step)
    if isinstance(attribute, list | tuple):
        return any(map(_is_on_device, attribute))
    return isinstance(attribute, OnDevice)


def as_array(value: Any) -> Any:
    """Like np.asarray, but it leaves a device's arrays where they are."""
    if isinstance(value, OnDevice):
        return run("full", value, shape=()) if value._is_number else value
    if isinstance(value, list | tuple) and holds_device_arrays(value):
        return run("stack", *map(as_array, value))
    if isinstance(value, np.ma.MaskedArray):
        raise unsupported("a masked array", "it would lose its mask, so use its .filled()")
    return np.asarray(value)


def as_operand(value: Any) -> Any:
    """For elementwise ops, where a Python number must stay one."""
    if isinstance(value, OnDevice) or type(value) in NUMBERS:
        return value
    return as_array(value)


def holds_device_arrays(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, items))  # A long list of numbers has few.
    if any(issubclass(kind, OnDevice) for kind in kinds):
        return True
    is_nested = any(issubclass(kind, list | tuple) for kind in kinds)
    return is_nested and any(isinstance(x, list | tuple) and holds_device_arrays(x) for x in items)


def unsupported(what: str, advice: str = "") -> Unimplemented:
    message = f"deviced does not support {what}"
    return Unimplemented(f"{message}; {advice}" if advice else message, "UNSUPPORTED")
