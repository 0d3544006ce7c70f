"""Python's own arithmetic, for a graph's scalars.

`1 - rate` must stay a Python number, which takes the precision of the array beside it. As an op it
would be a float64 array, and would widen that array.
"""

import operator
from collections.abc import Sequence

from deviced.common.errors import InvalidArgument
from deviced.common.ops.table import Operand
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

_OPERATORS = UNARY + BINARY + COMPARISONS
_MAX_EXPONENT = 64


def result_type(name: str, operands: Sequence[Operand]) -> type:
    try:
        if name not in _OPERATORS or not all(each in NUMBERS for each in operands):
            raise TypeError(f"the operators on scalars are {', '.join(_OPERATORS)}")
        return type(getattr(operator, name)(*[each(1) for each in operands]))  # type: ignore[operator]
    except TypeError as misfit:
        raise InvalidArgument(f"{name}: {misfit}", "BAD_OP") from None


def evaluate(name: str, expected: type, *numbers: Scalar) -> Scalar:
    try:
        match name, numbers:
            case "pow" | "lshift", (int(base), int(exponent)) if exponent > _MAX_EXPONENT and abs(
                base
            ) > (name == "pow"):
                raise OverflowError("the result is beyond 64 bits; write an operand as a float")
        result: Scalar = getattr(operator, name)(*numbers)
        if type(result) is not expected:  # As in 2 ** -1.
            found = type(result).__name__
            raise TypeError(f"it was traced as {expected.__name__}; write an operand as {found}")
    except (ArithmeticError, TypeError, ValueError) as misfit:
        raise InvalidArgument(f"{name}{numbers}: {misfit}", "BAD_OP") from None
    check_width(name, [result])
    return result
