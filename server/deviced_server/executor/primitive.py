"""A built primitive, and the check of each run's operands against it."""

from collections.abc import Sequence
from typing import Any

from deviced.common.errors import InvalidArgument
from deviced.common.limits import COMMAND_WEIGHT
from deviced.common.ops import Op
from deviced.common.ops.op import spell_operand
from deviced.common.spec import Spec
from deviced.common.values import unpack_scalar
from deviced.v1 import primitive_pb2
from deviced_server.backends.driver import Driver
from deviced_server.executor.work import Array, Launch

# An op has no native code. These cover its Python objects here and in the server.
_FIXED_BYTES = 4096
_BYTES_PER_OPERAND = 512
_WEIGHT_PER_OPERAND = 16


class Primitive:
    def __init__(self, descriptor: primitive_pb2.PrimitiveDescriptor, driver: Driver) -> None:
        op = Op.from_proto(descriptor)
        self.kernel = driver.compile(op)
        self.size_bytes = _FIXED_BYTES + _BYTES_PER_OPERAND * len(op.operands)
        self._name = op.name
        self._operands = op.operands
        self._array_specs = [each for each in op.operands if isinstance(each, Spec)]
        self._weight = COMMAND_WEIGHT + _WEIGHT_PER_OPERAND * len(op.operands)

    def launch(self, arrays: list[Array], scalars: Sequence[primitive_pb2.Scalar]) -> Launch:
        arguments: list[Any] = arrays
        if scalars or len(arrays) != len(self._operands):
            arguments = self._interleave(arrays, [unpack_scalar(each) for each in scalars[:]])
        elif [each.spec for each in arrays] != self._array_specs:
            raise self._mismatch(arrays, [])
        results = [Array(spec) for spec in self.kernel.outputs]
        return Launch(self.kernel, arrays, arguments, results, self._weight)

    def _interleave(self, arrays: list[Array], scalars: list[Any]) -> list[Any]:
        specs = [each.spec for each in arrays]
        if specs != self._array_specs or len(arrays) + len(scalars) != len(self._operands):
            raise self._mismatch(arrays, scalars)
        arguments: list[Any] = arrays.copy()
        remaining = iter(scalars)
        for position, operand in enumerate(self._operands):
            if type(operand) is not Spec:
                arguments.insert(position, next(remaining))
                if type(arguments[position]) is not operand:
                    raise self._mismatch(arrays, scalars)
        return arguments

    def _mismatch(self, arrays: list[Array], scalars: list[Any]) -> InvalidArgument:
        expected = ", ".join(map(spell_operand, self._operands))
        given = ", ".join([str(each.spec) for each in arrays] + [repr(each) for each in scalars])
        return InvalidArgument(
            f"{self._name} was built for ({expected}) and given ({given})", "OPERAND_MISMATCH"
        )
