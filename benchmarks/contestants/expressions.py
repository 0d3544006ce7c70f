"""Rewrites a function as its author would for numexpr, once, before it is timed.

Elementwise work becomes one expression. Reductions, matmuls and indexing, which numexpr lacks or
does more slowly, go to NumPy, and make their operands into arrays.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numexpr
import numpy

Step = Callable[[dict[str, Any]], Any]


class Expression:
    def __init__(self, steps: "Steps", text: str) -> None:
        self.steps, self.text = steps, text

    def array(self) -> str:
        """Evaluates it from here on, and returns the array's name."""
        if not self.text.isidentifier():
            text = self.text
            self.text = self.steps.add(lambda names: numexpr.evaluate(text, names)).text
        return self.text

    def in_numpy(self, function: Callable[..., Any], *others: "Expression") -> "Expression":
        arrays = [each.array() for each in (self, *others)]
        return self.steps.add(lambda names: function(*map(names.get, arrays)))

    def __getattr__(self, method: str) -> Any:
        return lambda **options: self.in_numpy(operator.methodcaller(method, **options))

    def __getitem__(self, key: Any) -> "Expression":
        return self.in_numpy(operator.itemgetter(key))

    def __matmul__(self, other: "Expression") -> "Expression":
        return self.in_numpy(operator.matmul, other)

    def __abs__(self) -> "Expression":
        return self.steps.abs(self)

    def __pow__(self, exponent: int) -> "Expression":
        return Expression(self.steps, f"({self.text}**{exponent})")

    @property
    def T(self) -> "Expression":
        return self.in_numpy(numpy.transpose)


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "gt": ">"}.items():
    setattr(Expression, f"__{_name}__", lambda a, b, s=_sign: a.steps.spell(f"({{}}{s}{{}})", a, b))
    setattr(
        Expression, f"__r{_name}__", lambda a, b, s=_sign: a.steps.spell(f"({{}}{s}{{}})", b, a)
    )


class Steps:
    """Stands in for the array module."""

    def __init__(self, dtype: numpy.dtype[Any]) -> None:
        self.steps: dict[str, Step] = {}
        self.numbers: dict[str, Any] = {}
        self._dtype = dtype

    def add(self, step: Step) -> Expression:
        self.steps[name := f"t{len(self.steps)}"] = step
        return Expression(self, name)

    def spell(self, form: str, *operands: Any) -> Expression:
        return Expression(self, form.format(*map(self._text, operands)))

    def radians(self, x: Expression) -> Any:
        return x * (math.pi / 180)

    def mean(self, x: Expression, **options: Any) -> Any:
        return x.mean(**options)

    def __getattr__(self, function: str) -> Callable[..., Expression]:
        return lambda *xs: self.spell(f"{function}({','.join(['{}'] * len(xs))})", *xs)

    def _text(self, operand: Any) -> str:
        if isinstance(operand, Expression):
            return operand.text
        # As a literal, a number would make float32 into float64.
        name = "n" + repr(float(operand)).encode().hex()
        self.numbers[name] = self._dtype.type(operand)
        return name


def recorded(function: Callable[..., Any], operands: list[Any]) -> Callable[..., Any]:
    steps = Steps(operands[0].dtype)
    given = [
        x if isinstance(x, float) else Expression(steps, f"x{n}") for n, x in enumerate(operands)
    ]
    returned = function(steps, *given)
    is_several = isinstance(returned, tuple)
    results = [each.array() for each in (returned if is_several else [returned])]

    def run(*operands: Any) -> Any:
        names = {f"x{n}": each for n, each in enumerate(operands)} | steps.numbers
        for name, step in steps.steps.items():
            names[name] = step(names)
        return tuple(map(names.get, results)) if is_several else names[results[0]]

    return run
