"""The arguments of a source kernel."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deviced.common import kernel
from deviced.common.errors import InvalidArgument
from deviced.common.kernel import Parameter, mismatch
from deviced.common.ops.op import describe_operand
from deviced.common.spec import Spec
from deviced.objects.array import Array
from deviced.v1.queue_pb2 import Launch

if TYPE_CHECKING:
    from deviced.objects.tenancy import Tenancy

Sizes = int | Iterable[int]


@dataclass(frozen=True)
class Out:
    """A result of a source kernel, which starts as zeros. It takes a Spec, or an array like it."""

    spec: Any


@dataclass(frozen=True)
class InOut:
    """A result of a source kernel, which starts as a copy of this array."""

    array: Array | ArrayLike


class Packed(NamedTuple):
    launch: Launch
    results: list[Spec]
    arrays: list[Array]  # Kept until the command that names them is queued.


def geometry(grid: Sizes, block: Sizes, shared_bytes: int, timeout: float, device: Any) -> Launch:
    try:
        grid, block = (
            [*map(operator.index, x if isinstance(x, Iterable) else [x])] for x in (grid, block)
        )
        shared_bytes, timeout = operator.index(shared_bytes), float(timeout)
    except (TypeError, ValueError) as cause:
        raise InvalidArgument(
            f"a launch's sizes are integers, and its timeout a number: {cause}", "BAD_LAUNCH"
        ) from None
    kernel.check_geometry(grid, block, shared_bytes, timeout, device)
    return Launch(grid=grid, block=block, shared_bytes=shared_bytes, timeout_seconds=timeout)


def pack(
    launch: Launch,
    parameters: Sequence[Parameter],
    arguments: Sequence[Any],
    tenancy: "Tenancy",
    upload: Callable[[Any], Array],
) -> Packed:
    packed = Packed(launch, [], [])
    taking = kernel.taking_arguments(parameters, len(arguments), launch.shared_bytes)
    for position, (parameter, given) in enumerate(zip(taking, arguments, strict=True)):
        argument = launch.arguments.add()
        if isinstance(given, Out):
            if not isinstance(spec := describe_operand(given.spec), Spec):
                raise mismatch(position, "is an Out, which takes a Spec or an array")
            argument.out.CopyFrom(spec.to_proto())
        elif isinstance(given, int | float | complex | np.generic | bytes):
            argument.value = _value(position, parameter, given)
            parameter.check_value(position, len(argument.value))
            continue
        else:
            source = given.array if isinstance(given, InOut) else given
            packed.arrays.append(array := source if type(source) is Array else upload(source))
            setattr(
                argument,
                "in_out" if isinstance(given, InOut) else "array",
                array._handle_on(tenancy),
            )
            spec = array._spec
        parameter.check_array(position, spec, is_result=isinstance(given, Out | InOut))
        if isinstance(given, Out | InOut):
            packed.results.append(spec)
    return packed


def _value(position: int, parameter: Parameter, given: Any) -> bytes:
    """A number takes the parameter's type, if it is of that kind and fits."""
    dtype = parameter.dtype
    if isinstance(given, bytes):
        return given
    if dtype is None or parameter.kind != "value":
        if not isinstance(given, np.generic) and parameter.kind == "value":
            raise mismatch(position, "has a type of its own; give a NumPy scalar or bytes")
        return np.asarray(given).tobytes()
    number = given.item() if isinstance(given, np.generic) else given
    try:
        return np.array(number if dtype.kind == "f" else operator.index(number), dtype).tobytes()
    except (TypeError, OverflowError):
        raise mismatch(position, f"takes {dtype}, and is given {given!r}") from None
