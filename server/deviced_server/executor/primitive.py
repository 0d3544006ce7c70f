"""A built primitive, and the check of each run's operands against it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from deviced.common.errors import Error, InvalidArgument
from deviced.common.limits import COMMAND_WEIGHT, OPERAND_WEIGHT
from deviced.common.ops import Operand
from deviced.common.ops.op import spell_operand
from deviced.common.spec import Spec
from deviced.common.values import unpack_scalar
from deviced.v1 import primitive_pb2
from deviced.v1.queue_pb2 import Run
from deviced_server.backends.driver import Routine
from deviced_server.executor.handles import Handles
from deviced_server.executor.stream import Stream
from deviced_server.executor.work import Array, Launch

# These cover its Python objects here and in the server.
_FIXED_BYTES = 4096
_BYTES_PER_OPERAND = 512


class Primitive:
    parameters: Sequence[primitive_pb2.KernelParameter] = ()
    model_inputs: Sequence[primitive_pb2.TensorInfo] = ()
    model_outputs: Sequence[primitive_pb2.TensorInfo] = ()

    def __init__(self, name: str, operands: tuple[Operand, ...], routine: Routine) -> None:
        self.routine = dataclasses.replace(routine, name=name.removeprefix("the "))
        self.outputs = routine.outputs
        self.new_launch: Callable[..., Launch] = Launch
        self.size_bytes = _FIXED_BYTES + _BYTES_PER_OPERAND * len(operands)
        self._name = name
        self._operands = operands
        self._array_specs = [each for each in operands if isinstance(each, Spec)]
        self._scalar_slots = [slot for slot in enumerate(operands) if type(slot[1]) is not Spec]
        self._weight = COMMAND_WEIGHT + OPERAND_WEIGHT * len(operands)

    def launch(self, run: Run, handles: Handles, stream: Stream) -> Launch:
        """This runs for every op, so it keeps to plain loops and leaves diagnosis to a miss."""
        inputs, scalars = run.inputs[:], run.scalars
        arrays: list[Any] = []
        specs = []
        for handle in inputs:
            if type(array := handles.get(handle)) is not Array:
                raise handles.miss(handle, "array")
            arrays.append(array)
            specs.append(array.spec)
        fits = specs == self._array_specs or self.accepts(specs)
        if not fits or len(scalars) != len(self._scalar_slots):
            raise self._mismatch(arrays, scalars)
        arguments = arrays
        if self._scalar_slots:
            arguments = arrays.copy()
            for (position, kind), scalar in zip(self._scalar_slots, scalars[:], strict=False):
                arguments.insert(position, unpack_scalar(scalar))
                if type(arguments[position]) is not kind:
                    raise self._mismatch(arrays, scalars)
        results = []
        for spec in self.outputs:
            results.append(Array(spec))
        return self.new_launch(self.routine, arrays, arguments, results, self._weight)

    def accepts(self, specs: list[Spec]) -> bool:
        """Says whether it takes arrays of other specs than it was built for."""
        return False

    def _mismatch(self, arrays: list[Array], scalars: Sequence[primitive_pb2.Scalar]) -> Error:
        for array in arrays:
            if array.error is not None:  # A rejected command's result has no true spec.
                return Error.from_proto(array.error)
        expected = ", ".join(map(spell_operand, self._operands))
        given = [str(each.spec) for each in arrays] + [repr(unpack_scalar(x)) for x in scalars]
        return InvalidArgument(
            f"{self._name} was built for ({expected}) and given ({', '.join(given)})",
            "OPERAND_MISMATCH",
        )
