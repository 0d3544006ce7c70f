"""The operators and methods of an ndarray."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from deviced.common.values import NUMBERS

# Importing `computing` and `rearranging` enters their functions in the table.
from deviced.habits import computing, functions, indexing, rearranging, ufuncs  # noqa: F401
from deviced.habits.base import OnDevice, as_operand, run, unsupported

_OPERANDS = (OnDevice, *NUMBERS, np.ndarray, np.generic, list, tuple)

Operator = Callable[[Any, Any], Any]


def _forward(name: str) -> Operator:
    def operate(self: OnDevice, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return run(name, self, as_operand(other))

    return operate


def _reflected(name: str) -> Operator:
    def operate(self: OnDevice, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return run(name, as_operand(other), self)

    return operate


def _in_place(forward: Operator) -> Operator:
    def operate(self: "Habits", other: Any) -> Any:
        result = forward(self, other)
        if result is NotImplemented or self._is_scalar:
            return result
        return self._update(ufuncs.fit_into(self, result))

    return operate


def _operators(name: str) -> tuple[Operator, Operator, Operator]:
    return _forward(name), _reflected(name), _in_place(_forward(name))


def _power(self: OnDevice, exponent: Any) -> Any:
    """As in NumPy, where `x ** 2` has the type of a square, and `np.power(x, 2)` need not."""
    if type(exponent) is int and exponent == 2 and not self._is_scalar:
        return run("square", self)
    return _forward("pow")(self, exponent)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: functions.apply(function, arguments, options)


def _one_sequence(arguments: tuple[Any, ...]) -> Any:
    """Reads `f(2, 3)` as `f((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


class Habits(OnDevice):
    __slots__ = ()

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __pow__, __rpow__, __ipow__ = _power, _reflected("pow"), _in_place(_power)
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")
    __hash__ = object.__hash__
    __getitem__ = indexing.index

    all, any = _method(np.all), _method(np.any)
    argmax, argmin, argsort = _method(np.argmax), _method(np.argmin), _method(np.argsort)
    max, min = _method(np.max), _method(np.min)
    sum, prod, mean = _method(np.sum), _method(np.prod), _method(np.mean)
    std, var = _method(np.std), _method(np.var)
    cumsum, cumprod = _method(np.cumsum), _method(np.cumprod)
    astype, copy = _method(np.astype), _method(np.copy)
    clip, round, dot = _method(np.clip), _method(np.round), _method(np.dot)
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)
    take, repeat = _method(np.take), _method(np.repeat)

    def __neg__(self) -> Any:
        return run("negative", self)

    def __pos__(self) -> Any:
        return run("positive", self)

    def __abs__(self) -> Any:
        return run("abs", self)

    def __invert__(self) -> Any:
        return run("bitwise_invert", self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise unsupported("assigning to part of an array", "use np.where or np.concatenate")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return ufuncs.apply(ufunc, method, inputs, options)

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        return functions.apply(function, arguments, options)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Any:
        return run("real", self)

    @property
    def imag(self) -> Any:
        return run("imag", self)

    def conj(self) -> Any:
        return run("conj", self) if self.dtype.kind == "c" else self

    conjugate = conj

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return functions.apply(np.reshape, (self, _one_sequence(shape)), options)

    def transpose(self, *axes: Any) -> Any:
        return functions.apply(np.transpose, (self, _one_sequence(axes) if axes else None), {})

    def flatten(self, *arguments: Any, **options: Any) -> Any:
        return self.ravel(*arguments, **options).copy()

    def top_k(self, k: int, axis: int = -1, mode: str = "largest") -> Any:
        """Returns the k best values along an axis, and their indices. NumPy has no such method."""
        return run("top_k", self, k=k, axis=axis, mode=mode)

    def _update(self, result: Any, /) -> Any:
        """Returns what `self += ...` gives, where `result` has this array's shape and type."""
        return result
