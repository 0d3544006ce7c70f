"""Checks a call's operands against a descriptor that was made earlier."""

from deviced.common.errors import InvalidArgument
from deviced.common.graph import Graph
from deviced.common.ops import Op, Operand
from deviced.common.ops.op import spell_operand
from deviced.common.spec import Spec
from deviced.common.values import Scalar, check_width

_WIDER_TYPES = {bool: (int, float, complex), int: (float, complex), float: (complex,)}


def fit(descriptor: Op | Graph, operands: list[Operand], scalars: list[Scalar]) -> None:
    """A scalar may widen, in place."""
    if tuple(operands) == descriptor.operands:
        return
    if len(operands) != len(descriptor.operands) or not all(
        given == wanted or wanted in _WIDER_TYPES.get(given, ())  # type: ignore[arg-type]
        for given, wanted in zip(operands, descriptor.operands, strict=True)
    ):
        given = ", ".join(map(spell_operand, operands))
        raise InvalidArgument(f"{descriptor.title} cannot take ({given})", "OPERAND_MISMATCH")
    check_width(descriptor.title, scalars)
    kinds = (each for each in descriptor.operands if not isinstance(each, Spec))
    scalars[:] = [None if x is None else kind(x) for kind, x in zip(kinds, scalars, strict=True)]
