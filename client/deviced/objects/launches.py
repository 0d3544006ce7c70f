"""Turns a call of `stream.launch` into a command."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from deviced.common import kernel, limits
from deviced.common.errors import InvalidArgument
from deviced.common.kernel import Kernel, Parameter, mismatch
from deviced.common.ops.op import describe_operand
from deviced.common.spec import Spec
from deviced.objects.array import Array
from deviced.objects.primitive import Primitive
from deviced.v1.queue_pb2 import Launch

if TYPE_CHECKING:
    from deviced.objects.stream import Stream

Sizes = int | Iterable[int]


@dataclass(frozen=True)
class Out:
    """A result of a source kernel, which starts as zeros. It takes a Spec, or an array like it."""

    spec: Any


@dataclass(frozen=True)
class InOut:
    """A result of a source kernel, which starts as a copy of this array."""

    array: Array | ArrayLike


def launch(
    stream: "Stream[Any]",
    primitive: Primitive,
    arguments: Sequence[Any],
    grid: Sizes,
    block: Sizes,
    shared_bytes: int,
    timeout: float,
) -> Array | tuple[Array, ...]:
    if not isinstance(primitive, Primitive) or not isinstance(primitive.descriptor, Kernel):
        message = "launch takes what a sandbox's get_or_create_primitive(Kernel(...)) returns"
        raise InvalidArgument(message, "BAD_TYPE")
    tenancy = stream._tenancy
    on, held = stream._live_handle(), primitive._handle_on(tenancy)
    packed = _geometry(grid, block, shared_bytes, timeout, tenancy.device.description)
    inputs: list[Array] = []  # Kept until the command that names them is queued.
    specs = _add_arguments(packed, primitive.parameters, arguments, stream, inputs)
    results = tuple(Array(tenancy, tenancy.session.new_handle(), spec) for spec in specs)
    weight = limits.COMMAND_WEIGHT + packed.ByteSize()
    stream._queue.run(on, held, (), (), [each._handle for each in results], weight, packed)
    stream._credit.spend(weight)
    return results[0] if len(results) == 1 else results


def _geometry(grid: Sizes, block: Sizes, shared_bytes: int, timeout: float, device: Any) -> Launch:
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


def _add_arguments(
    packed: Launch,
    parameters: Sequence[Parameter],
    arguments: Sequence[Any],
    stream: "Stream[Any]",
    inputs: list[Array],
) -> list[Spec]:
    """Returns the specs of the results."""
    results = []
    taking = kernel.taking_arguments(parameters, len(arguments), packed.shared_bytes)
    for position, (parameter, given) in enumerate(zip(taking, arguments, strict=True)):
        argument = packed.arguments.add()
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
            inputs.append(array := source if type(source) is Array else stream.upload(source))
            field = "in_out" if isinstance(given, InOut) else "array"
            setattr(argument, field, array._handle_on(stream._tenancy))
            spec = array._spec
        parameter.check_array(position, spec, is_result=isinstance(given, Out | InOut))
        if isinstance(given, Out | InOut):
            results.append(spec)
    return results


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
