"""Finds the op that a call to `Stream.run` means, and checks its operands, quickly."""

import pickle
from typing import Any

from deviced.common.errors import InvalidArgument
from deviced.common.ops import Op, Operand
from deviced.common.ops.op import spell_operand
from deviced.common.spec import Spec
from deviced.common.values import WIRE_INTEGERS, Scalar

_REMEMBERED = 4096
_WIDER_TYPES = {bool: (int, float, complex), int: (float, complex), float: (complex,)}

_ops: dict[tuple[Any, ...], Op] = {}


def op_for(name: str, operands: list[Operand], attributes: dict[str, Any]) -> Op:
    try:
        # Bytes, because 1, 1.0 and True are equal as keys, and lists and slices are no keys at all.
        key = (name, (attributes and pickle.dumps(attributes)) or None, *operands)
    except (pickle.PicklingError, TypeError, AttributeError):
        return Op(name, *operands, **attributes)
    op = _ops.get(key)
    if op is None:
        if len(_ops) >= _REMEMBERED:
            _ops.clear()
        op = _ops[key] = Op(name, *operands, **attributes)
    return op


def fit(op: Op, operands: list[Operand], scalars: list[Scalar], attributes: dict[str, Any]) -> None:
    """Checks operands against an op that was described earlier. A scalar may widen, in place."""
    if attributes:
        raise InvalidArgument(f"{op} has its attributes already", "OPERAND_MISMATCH")
    if tuple(operands) == op.operands:
        return
    if len(operands) != len(op.operands) or not all(
        given == wanted or wanted in _WIDER_TYPES.get(given, ())  # type: ignore[arg-type]
        for given, wanted in zip(operands, op.operands, strict=True)
    ):
        given = ", ".join(map(spell_operand, operands))
        raise InvalidArgument(f"{op} cannot take ({given})", "OPERAND_MISMATCH")
    _check_width(op, scalars)
    kinds = (each for each in op.operands if not isinstance(each, Spec))
    scalars[:] = [None if x is None else kind(x) for kind, x in zip(kinds, scalars, strict=True)]


def check_integers(op: Op, scalars: list[Scalar]) -> None:
    """Raises now what NumPy would raise on the device, where it would fail the stream."""
    for scalar in scalars:
        if type(scalar) is int and not 0 <= scalar <= 127:  # Every type holds these.
            _check_width(op, scalars)
            op.check_scalars(scalars)


def _check_width(op: Op, scalars: list[Scalar]) -> None:
    if any(type(each) is int and each not in WIRE_INTEGERS for each in scalars):
        raise InvalidArgument(f"{op}: an integer is beyond 64 bits; write it as a float", "BAD_OP")
