"""Python's own arithmetic, for a graph's scalars.

`1 - rate` must stay a Python number, which takes the precision of the array beside it. As an op it
would be a float64 array, and would widen that array.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from deviced.common.errors import InvalidArgument
from deviced.common.ops.table import Operand, sample
from deviced.common.values import NUMBERS, Scalar, check_width

UNARY = ("neg", "pos", "abs", "invert")
BINARY = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and_",
    "or_",
    "xor",
)
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in UNARY + BINARY + COMPARISONS},
    "real": operator.attrgetter("real"),
    "imag": operator.attrgetter("imag"),
    "conjugate": operator.methodcaller("conjugate"),
}
_MAX_EXPONENT = 64


def result_type(name: str, operands: Sequence[Operand]) -> type:
    try:
        if name not in _OPERATORS or not all(each in NUMBERS for each in operands):
            raise TypeError(f"the operators on scalars are {', '.join(_OPERATORS)}")
        return type(_OPERATORS[name](*map(sample, operands)))
    except TypeError as misfit:
        raise InvalidArgument(f"{name}: {misfit}", "BAD_OP") from None


def evaluate(name: str, expected: type, *numbers: Scalar) -> Scalar:
    try:
        if _would_be_huge(name, numbers):
            raise OverflowError("the result is beyond 64 bits; write an operand as a float")
        result: Scalar = _OPERATORS[name](*numbers)
        if type(result) is not expected:  # As in 2 ** -1.
            found = type(result).__name__
            raise TypeError(f"it was traced as {expected.__name__}; write an operand as {found}")
    except (ArithmeticError, TypeError, ValueError) as misfit:
        raise InvalidArgument(f"{name}{numbers}: {misfit}", "BAD_OP") from None
    check_width(name, [result])
    return result


def _would_be_huge(name: str, numbers: Sequence[Scalar]) -> bool:
    """Python's integers have no bound, and such a one could take all the time and memory."""
    match name, numbers:
        case "pow", (int(base), int(exponent)):
            return abs(base) > 1 and exponent > _MAX_EXPONENT
        case "lshift", (int(base), int(exponent)):
            return base != 0 and exponent > _MAX_EXPONENT
    return False
