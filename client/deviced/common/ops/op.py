"""A built-in op applied to operands of known specs: the descriptor of a primitive."""

import difflib
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from deviced.common import limits, values
from deviced.common.errors import InvalidArgument
from deviced.common.ops.table import OPS, Definition, Operand, Placement, sample
from deviced.common.spec import Spec
from deviced.v1 import primitive_pb2 as pb

# What planners, and NumPy within them, raise for operands or attributes that do not fit.
_MISFITS = (TypeError, ValueError, IndexError, ArithmeticError)
_MOST_REMEMBERED = 4096

_remembered: "dict[tuple[Any, ...], Op]" = {}


class Op:
    """`Op("sum", Spec((8, 8), "float32"), axis=1)`.

    An operand is a Spec, anything with a shape and a dtype, or a Python number or its type. Only
    a number's type counts: its value is given at each run.
    """

    def __init__(self, name: str, /, *operands: object, **attributes: Any) -> None:
        definition = definition_of(name)
        operands = arrange(definition, operands, attributes)
        limits.check_count("operands", len(operands), limits.MAX_OPERANDS)
        self.name = name
        self.operands = tuple(map(describe_operand, operands))
        try:
            definition.signature.bind(*self.operands, **attributes)
            if not definition.takes_scalars and not all(type(x) is Spec for x in self.operands):
                raise TypeError("its operands must be arrays")
            _check_storage_types(definition, self.operands)
            self.plan = definition.planner(*self.operands, **attributes)
            _check_storage_types(definition, self.plan.outputs)
            self.proto = self._pack()
        except _MISFITS as misfit:
            call = _spell(name, self.operands, attributes)
            hint = _keywords_hint(definition) if isinstance(misfit, TypeError) else ""
            raise InvalidArgument(f"{call}: {str(misfit).strip()}{hint}", "BAD_OP") from None
        self.outputs = self.plan.outputs
        self.key = self.proto.SerializeToString(deterministic=True)
        limits.check_count("bytes in a descriptor", len(self.key), limits.MAX_DESCRIPTOR_BYTES)

    @property
    def title(self) -> str:
        """The descriptor in one line."""
        return str(self)

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(self.plan.attributes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return op_for, (self.name, self.operands, self.plan.attributes)

    def __str__(self) -> str:
        return _spell(self.name, self.operands, self.plan.attributes)

    def __repr__(self) -> str:
        return f"<Op {self} -> {', '.join(map(str, self.outputs))}>"

    def check_scalars(self, scalars: Sequence[values.Scalar]) -> None:
        """Refuses values that NumPy would, such as 300 beside an int8 array."""
        for scalar in scalars:
            if type(scalar) is int and not 0 <= scalar <= 127:  # Every type holds these.
                values.check_width(self, scalars)
                return self._try_scalars(scalars)
        return None

    def _try_scalars(self, scalars: Sequence[values.Scalar]) -> None:
        is_untyped = "dtype" not in self.plan.attributes and Spec not in map(type, self.operands)
        if is_untyped and any(type(each) is int and each >= 1 << 63 for each in scalars):
            message = f"{self}: with no array beside it, an integer must fit int64"
            raise InvalidArgument(message, "BAD_OP")
        given = iter(scalars)
        arguments = [sample(x) if isinstance(x, Spec) else next(given) for x in self.operands]
        (result,) = self.outputs
        extra = {"out": sample(result)} if self.plan.placement is Placement.OUT else {}
        try:
            with np.errstate(all="ignore"):
                self.plan.compute(*arguments, **extra)
        except _MISFITS as misfit:
            raise InvalidArgument(f"{self}: {misfit}", "BAD_OP") from None

    def _pack(self) -> pb.PrimitiveDescriptor:
        descriptor = pb.PrimitiveDescriptor()
        descriptor.op.name = self.name
        descriptor.op.operands.extend(map(pack_operand, self.operands))
        for name, value in self.plan.attributes.items():
            values.pack_attribute(value, descriptor.op.attributes[name])
        return descriptor

    @classmethod
    def from_proto(cls, descriptor: pb.PrimitiveDescriptor) -> Self:
        if not descriptor.HasField("op"):
            raise InvalidArgument("the primitive's descriptor is empty", "BAD_OP")
        op = descriptor.op
        attributes = unpack_attributes(op.name, op.attributes)
        return cls(op.name, *map(unpack_operand, op.operands), **attributes)


def op_for(name: str, operands: Sequence[Operand], attributes: dict[str, Any]) -> Op:
    """Returns `Op(name, *operands, **attributes)`, and remembers it, as planning is slow."""
    try:
        # Bytes, because 1, 1.0 and True are equal as keys, and lists and slices are no keys at all.
        key = (name, (attributes and pickle.dumps(attributes)) or None, *operands)
    except (pickle.PicklingError, TypeError, AttributeError):
        return Op(name, *operands, **attributes)
    op = _remembered.get(key)
    if op is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        op = _remembered[key] = Op(name, *operands, **attributes)
    return op


def unpack_attributes(name: str, packed: Mapping[str, pb.Attribute]) -> dict[str, Any]:
    attributes = {key: values.unpack_attribute(each) for key, each in packed.items()}
    # As an attribute, a scalar operand's value would become part of the cache's key.
    if misplaced := attributes.keys() & definition_of(name).keyword_operands:
        raise InvalidArgument(f"{name}: {misplaced.pop()} must be an operand", "BAD_OP")
    return attributes


def definition_of(name: str) -> Definition:
    if name in OPS:
        return OPS[name]
    near = difflib.get_close_matches(str(name)[:64], OPS)
    hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
    raise InvalidArgument(f"there is no op named {name!r}{hint}", "UNKNOWN_OP")


def arrange(
    definition: Definition, operands: tuple[Any, ...], attributes: dict[str, Any]
) -> tuple[Any, ...]:
    """Returns all operands by position, and takes those given by keyword out of `attributes`."""
    if definition.takes_list and len(operands) == 1 and type(operands[0]) in (list, tuple):
        return tuple(operands[0])
    if names := definition.keyword_operands:
        absent = definition.operand_count - len(operands)
        if 0 < absent <= len(names):
            return (*operands, *(attributes.pop(name, None) for name in names[-absent:]))
    return operands


def _keywords_hint(definition: Definition) -> str:
    keywords = [f"{each}=" for each in definition.attribute_defaults]
    return f"; its attributes go by keyword: {', '.join(keywords)}" if keywords else ""


def _check_storage_types(definition: Definition, specs: Sequence[Operand]) -> None:
    if not definition.does_no_arithmetic and any(
        type(x) is Spec and x.is_for_storage for x in specs
    ):
        raise TypeError("bfloat16 is for storage; convert it with astype, and compute in float32")


def describe_operand(operand: Any) -> Operand:
    if type(operand) is Spec:
        return operand
    kind = operand if isinstance(operand, type) else type(operand)
    if kind in values.SCALAR_TYPES:
        return kind
    if kind is not operand and hasattr(operand, "shape") and hasattr(operand, "dtype"):
        return Spec(operand.shape, operand.dtype)
    raise InvalidArgument(
        f"an operand is a Spec, an array or a Python number, not {kind.__name__}", "BAD_OP"
    )


def pack_operand(operand: Operand) -> pb.Operand:
    if isinstance(operand, Spec):
        return pb.Operand(array=operand.to_proto())
    return pb.Operand(scalar=values.SCALAR_TYPES[operand])


def unpack_operand(operand: pb.Operand) -> Operand:
    if operand.HasField("array"):
        return Spec.from_proto(operand.array)
    if operand.scalar not in values.PYTHON_TYPES:
        raise InvalidArgument("an operand has neither a spec nor a scalar type", "BAD_OP")
    return values.PYTHON_TYPES[operand.scalar]


def spell_operand(operand: Operand) -> str:
    return str(operand) if isinstance(operand, Spec) else operand.__name__


def _spell(name: str, operands: Sequence[Operand], attributes: dict[str, Any]) -> str:
    keywords = (f"{key}={value!r}" for key, value in attributes.items())
    return f"{name}({', '.join([*map(spell_operand, operands), *keywords])})"
