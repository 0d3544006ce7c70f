"""Scalar operands and op attributes, to and from the wire."""

from collections.abc import Iterable
from typing import Any

from deviced.common.errors import InvalidArgument
from deviced.v1 import primitive_pb2 as pb

Scalar = bool | int | float | complex | None

NUMBERS = (bool, int, float, complex)
SCALAR_TYPES: dict[type, pb.ScalarType.ValueType] = {
    bool: pb.SCALAR_TYPE_BOOL,
    int: pb.SCALAR_TYPE_INT,
    float: pb.SCALAR_TYPE_FLOAT,
    complex: pb.SCALAR_TYPE_COMPLEX,
    type(None): pb.SCALAR_TYPE_NONE,
}
PYTHON_TYPES = {number: kind for kind, number in SCALAR_TYPES.items()}
_WIRE_INTEGERS = range(-(1 << 63), 1 << 64)


def check_width(user: object, scalars: Iterable[Scalar]) -> None:
    if any(type(each) is int and each not in _WIRE_INTEGERS for each in scalars):
        message = f"{user}: an integer is beyond 64 bits; write it as a float"
        raise InvalidArgument(message, "BAD_OP")


def pack_scalar(value: Scalar, into: pb.Scalar) -> None:
    if isinstance(value, float):
        into.float_value = value
    elif isinstance(value, bool):
        into.bool_value = value
    elif isinstance(value, int):
        if value < 1 << 63:
            into.int_value = value
        else:
            into.uint_value = value
    elif isinstance(value, complex):
        into.complex_value.real = value.real
        into.complex_value.imag = value.imag
    else:
        into.SetInParent()


def unpack_scalar(scalar: pb.Scalar) -> Scalar:
    kind = scalar.WhichOneof("kind")
    if kind == "complex_value":
        return complex(scalar.complex_value.real, scalar.complex_value.imag)
    return None if kind is None else getattr(scalar, kind)


def pack_attribute(value: Any, into: pb.Attribute) -> None:
    if isinstance(value, str) or value is ...:
        into.text = "..." if value is ... else value
    elif isinstance(value, tuple):
        into.list.SetInParent()
        for item in value:
            pack_attribute(item, into.list.items.add())
    elif isinstance(value, slice):
        into.slice.CopyFrom(pb.Slice(start=value.start, stop=value.stop, step=value.step))
    else:
        pack_scalar(value, into.scalar)


def unpack_attribute(attribute: pb.Attribute) -> Any:
    match attribute.WhichOneof("kind"):
        case "scalar":
            return unpack_scalar(attribute.scalar)
        case "text":
            return ... if attribute.text == "..." else attribute.text
        case "list":
            return tuple(map(unpack_attribute, attribute.list.items))
        case "slice":
            given = {field.name: value for field, value in attribute.slice.ListFields()}
            return slice(given.get("start"), given.get("stop"), given.get("step"))
    raise InvalidArgument("an attribute has no value", "BAD_OP")
