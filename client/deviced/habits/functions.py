"""The table of NumPy's functions.

One that has an op's name runs that op, unless `implements` gives it another way. Such a way takes
those of NumPy's arguments that we support, under their names, and calls other functions through
`np`, so that any of its operands may be NumPy's own.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from deviced.common.errors import InvalidArgument
from deviced.common.ops import OPS
from deviced.habits.base import as_array, as_operand, run, unsupported

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


def _namesakes() -> Iterator[tuple[Function, str]]:
    """Yields NumPy's functions that have an op's name, and that offer an array their calls."""
    for name, definition in OPS.items():
        for module in (np, np.fft, np.linalg):
            function = getattr(module, name, None)
            if definition.operand_count and isinstance(function, type(np.sum)):
                yield function, name
                break  # Where np.linalg repeats a name, as with `trace`, it is another function.


def _running(name: str, function: Function) -> Function:
    """NumPy's first parameters are the op's operands, and the others must be its attributes."""
    definition = OPS[name]
    count, defaults = definition.operand_count, definition.attribute_defaults
    convert = as_operand if definition.takes_scalars else as_array

    def call(*arguments: Any, **given: Any) -> Any:
        if len(arguments) != count:
            arguments = _split_arguments(function, count, arguments, given)
        for key in given:
            if key not in defaults:
                raise unsupported(f"{key}= in {_name_of(function)}")
            if type(defaults[key]) is bool:  # NumPy takes any truth value.
                given[key] = bool(given[key])
        operands = arguments[0] if definition.takes_list else arguments
        return run(name, *map(convert, operands), **given)

    return call


def _split_arguments(
    function: Function, count: int, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, ...]:
    """Returns the first `count` arguments, and leaves the others in `options`."""
    names = _parameters_of(function)
    if len(arguments) < count:
        by_keyword = [options.pop(x) for x in names[len(arguments) : count] if x in options]
        return (*arguments, *by_keyword)
    for position, value in enumerate(arguments[count:], count):
        if position >= len(names) or names[position] in options:
            raise unsupported(f"this call of {_name_of(function)}: it has too many arguments")
        if value is not None or names[position] != "out":
            options[names[position]] = value
    return arguments[:count]


@functools.cache
def _parameters_of(function: Function) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


FUNCTIONS: dict[Function, Function] = {
    function: _running(name, function) for function, name in _namesakes()
}


def implements(*functions: Function) -> Callable[[F], F]:
    def enter(implementation: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return enter


def apply(function: Function, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    if (implementation := FUNCTIONS.get(function)) is None:
        raise unsupported(_name_of(function), "docs/numpy.md lists what it does")
    if "out" in options and options["out"] is None:
        options = {name: value for name, value in options.items() if name != "out"}
    try:
        return implementation(*arguments, **options)
    except TypeError:
        try:
            inspect.signature(implementation).bind(*arguments, **options)
        except TypeError as misfit:
            raise unsupported(f"this call of {_name_of(function)}: {misfit}") from None
        raise
    except (ValueError, IndexError) as misfit:  # From NumPy, working on shapes.
        raise InvalidArgument(f"{_name_of(function)}: {misfit}", "BAD_OP") from None


def _name_of(function: Function) -> str:
    return f"{function.__module__}.{function.__name__}"
