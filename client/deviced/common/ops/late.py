"""An op whose arrays' shapes and types are taken when it runs, as a model's outputs need."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from deviced.common import limits, values
from deviced.common.errors import InvalidArgument
from deviced.common.ops.attributes import dtype_name
from deviced.common.ops.op import Op, definition_of, op_for, unpack_attributes
from deviced.common.ops.table import Operand
from deviced.common.spec import UNKNOWN, Spec
from deviced.v1 import primitive_pb2 as pb


class LateOp:
    def __init__(self, name: str, operands: Sequence[Operand], attributes: dict[str, Any]) -> None:
        definition = definition_of(name)
        limits.check_count("operands", len(operands), limits.MAX_OPERANDS)
        self.name = name
        self.operands = tuple(UNKNOWN if isinstance(each, Spec) else each for each in operands)
        self.outputs = (UNKNOWN,) * definition.results
        self.proto = pb.PrimitiveDescriptor(late_op=pb.LateOpDescriptor(name=name))
        self.proto.late_op.operands.extend(
            pb.SCALAR_TYPE_UNSPECIFIED if isinstance(x, Spec) else values.SCALAR_TYPES[x]
            for x in operands
        )
        try:
            definition.signature.bind(*operands, **attributes)
            self._attributes = {key: _plain(key, value) for key, value in attributes.items()}
            for key, value in self._attributes.items():
                values.pack_attribute(value, self.proto.late_op.attributes[key])
        except (TypeError, ValueError) as misfit:
            raise InvalidArgument(f"{name}: {misfit}", "BAD_OP") from None
        self.key = self.proto.SerializeToString(deterministic=True)

    @property
    def title(self) -> str:
        """The descriptor in one line."""
        return f"{self.name}, on arrays of any shape"

    def check_scalars(self, scalars: Sequence[values.Scalar]) -> None:
        values.check_width(self.name, scalars)

    def on(self, operands: Sequence[Operand]) -> Op:
        return op_for(self.name, operands, self._attributes)

    @classmethod
    def from_proto(cls, op: pb.LateOpDescriptor) -> Self:
        operands = [values.PYTHON_TYPES.get(each, UNKNOWN) for each in op.operands]
        return cls(op.name, operands, unpack_attributes(op.name, op.attributes))


def _plain(key: str, value: Any) -> Any:
    """Returns an attribute in the few types that travel."""
    if key == "dtype":
        return dtype_name(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        if key == "key" and isinstance(value, list):
            raise TypeError("for an index array, use take")
        return tuple(_plain(key, each) for each in value)
    if value is ... or isinstance(value, (*values.SCALAR_TYPES, str, slice)):
        return value
    raise TypeError(f"{key} cannot be {value!r}")
