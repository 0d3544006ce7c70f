"""Ops that run as one command: the descriptor of a fused primitive."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from deviced.common import limits, values
from deviced.common.errors import InvalidArgument
from deviced.common.ops import Op, Operand, arithmetic
from deviced.common.ops.op import (
    op_for,
    pack_operand,
    spell_operand,
    unpack_attributes,
    unpack_operand,
)
from deviced.common.spec import Spec
from deviced.v1 import primitive_pb2 as pb

PARAMETER, LITERAL, CONSTANT = "parameter", "literal", "constant"
OP, ARITHMETIC, PICK = "op", "arithmetic", "pick"

_SEVERAL: type = tuple  # The type of an op that has several results.


class Instruction(NamedTuple):
    """One value of a graph. primitive.proto describes the kinds."""

    id: int
    kind: str
    type: Operand
    # A literal's number, a constant's array, an Op, an operator's name, or a result's index.
    detail: Any = None
    operands: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """The op's or operator's name, or else the kind."""
        if self.kind == OP:
            return str(self.detail.name)
        return str(self.detail) if self.kind == ARITHMETIC else self.kind

    def __str__(self) -> str:
        words = [f"%{each}" for each in self.operands]
        if self.kind == OP:
            words += [f"{key}={value!r}" for key, value in self.detail.plan.attributes.items()]
        elif self.kind in (LITERAL, PICK) or (self.kind == CONSTANT and not self.detail.ndim):
            words.append(str(self.detail))
        return f"%{self.id}: {spell_operand(self.type)} = {self.name}({', '.join(words)})"


class Builder:
    """Checks instructions as they are added. Each method returns the new one's id."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []

    def parameter(self, operand: Operand) -> int:
        return self._add(PARAMETER, operand)

    def literal(self, number: values.Scalar) -> int:
        if type(number) is int:
            values.check_width("a traced function", [number])
        return self._add(LITERAL, type(number), number)

    def constant(self, array: NDArray[Any]) -> int:
        """The array must never change."""
        return self._add(CONSTANT, Spec(array.shape, array.dtype), array)

    def op(self, name: str, operands: Sequence[int], attributes: dict[str, Any]) -> int:
        types, scalars = [], []
        for number in operands:
            types.append((given := self.instructions[number]).type)
            if type(given.type) is not Spec:
                scalars.append(given)
        op = op_for(name, types, attributes)
        if int in types and all(each.kind == LITERAL for each in scalars):
            op.check_scalars([each.detail for each in scalars])
        outputs = op.plan.outputs
        return self._add(OP, outputs[0] if len(outputs) == 1 else _SEVERAL, op, tuple(operands))

    def arithmetic(self, name: str, operands: Sequence[int]) -> int:
        kind = arithmetic.result_type(name, [self.instructions[each].type for each in operands])
        return self._add(ARITHMETIC, kind, name, tuple(operands))

    def pick(self, index: int, operands: Sequence[int]) -> int:
        match [self.instructions[each] for each in operands]:
            case [source] if source.type is _SEVERAL and index < len(source.detail.outputs):
                return self._add(PICK, source.detail.outputs[index], index, (source.id,))
        raise InvalidArgument(f"pick {index} needs one op with that many results", "BAD_OP")

    def _add(
        self, kind: str, result: Operand, detail: Any = None, operands: tuple[int, ...] = ()
    ) -> int:
        number = len(self.instructions)
        if number >= limits.MAX_INSTRUCTIONS:
            limits.check_count("instructions", number + 1, limits.MAX_INSTRUCTIONS)
        self.instructions.append(Instruction(number, kind, result, detail, operands))
        return number


class Graph:
    """What `deviced.trace` returns. Printing it lists its instructions."""

    name = "graph"

    def __init__(
        self,
        instructions: Sequence[Instruction],
        results: Sequence[int],
        layout: str = "",
        captured: Sequence[Any] = (),
    ) -> None:
        self.instructions = tuple(instructions)
        self.results = tuple(results)
        self.layout = layout
        # Arrays that the function took from its surroundings. They are the last operands.
        self.captured = tuple(captured)
        self.operands = tuple([each.type for each in instructions if each.kind == PARAMETER])
        types = [instructions[each].type for each in results]
        self.outputs = tuple([each for each in types if type(each) is Spec])
        if not results or len(self.outputs) != len(results):
            raise InvalidArgument("a graph's results are one or more arrays", "BAD_GRAPH")
        limits.check_count("operands", len(self.operands), limits.MAX_OPERANDS)
        limits.check_count("results", len(results), limits.MAX_OPERANDS)

    @functools.cached_property
    def key(self) -> bytes:
        """The descriptor's encoding. Encoded fields join, so each instruction is encoded once."""
        parts = list(map(_encode, self.instructions))
        parts.append(_as_descriptor(pb.GraphDescriptor(outputs=self.results, layout=self.layout)))
        key = b"".join(parts)
        limits.check_count("bytes in a graph", len(key), limits.MAX_GRAPH_BYTES)
        return key

    @property
    def proto(self) -> pb.PrimitiveDescriptor:
        return pb.PrimitiveDescriptor.FromString(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def title(self) -> str:
        """The descriptor in one line."""
        operands = ", ".join(map(spell_operand, self.operands))
        return f"graph({operands}) of {len(self.instructions):,} instructions"

    def check_scalars(self, scalars: Sequence[values.Scalar]) -> None:
        values.check_width("a graph's operand", scalars)

    def __repr__(self) -> str:
        return f"<{self.title} -> {', '.join(map(str, self.outputs))}>"

    def __str__(self) -> str:
        results = ", ".join(f"%{each}" for each in self.results)
        return "\n".join([*map(str, self.instructions), f"return {results}"])

    @classmethod
    def of_one(cls, op: Op) -> Self:
        builder = Builder()
        last = builder.op(op.name, list(map(builder.parameter, op.operands)), op.attributes)
        picks = range(len(op.outputs))
        results = [last] if len(picks) == 1 else [builder.pick(each, [last]) for each in picks]
        return cls(builder.instructions, results)

    @classmethod
    def from_proto(cls, graph: pb.GraphDescriptor) -> Self:
        limits.check_count("instructions", len(graph.instructions), limits.MAX_INSTRUCTIONS)
        builder = Builder()
        for number, instruction in enumerate(graph.instructions):
            try:
                _unpack(builder, instruction)
            except InvalidArgument as error:
                raise InvalidArgument(f"instruction {number}: {error}", error.reason) from None
        if max(graph.outputs, default=-1) >= len(builder.instructions):
            raise InvalidArgument(f"there is no instruction {max(graph.outputs)}", "BAD_GRAPH")
        return cls(builder.instructions, graph.outputs[:], graph.layout)


def _unpack(builder: Builder, instruction: pb.Instruction) -> int:
    operands = instruction.operands[:]
    if operands and max(operands) >= len(builder.instructions):
        raise InvalidArgument(f"its operand {max(operands)} does not come before it", "BAD_GRAPH")
    match instruction.WhichOneof("kind"):
        case "op":
            name = instruction.op
            return builder.op(name, operands, unpack_attributes(name, instruction.attributes))
        case "parameter":
            return builder.parameter(unpack_operand(instruction.parameter))
        case "literal":
            return builder.literal(values.unpack_scalar(instruction.literal))
        case "arithmetic":
            return builder.arithmetic(instruction.arithmetic, operands)
        case "pick":
            return builder.pick(instruction.pick, operands)
        case "constant":
            spec, data = Spec.from_proto(instruction.constant.spec), instruction.constant.data
            spec.check_byte_count(len(data))
            return builder.constant(np.ndarray(spec.shape, spec.dtype, data))
    raise InvalidArgument("it is empty", "BAD_GRAPH")


def _encode(instruction: Instruction) -> bytes:
    _, kind, result, detail, operands = instruction
    if kind == CONSTANT:
        assert isinstance(result, Spec)
        constant = pb.Constant(spec=result.to_proto(), data=detail.tobytes())
        return _as_descriptor(pb.GraphDescriptor(instructions=[pb.Instruction(constant=constant)]))
    # As text, equal numbers such as 0.0 and -0.0 are told apart.
    return _encode_small(kind, result, detail, operands, repr(detail) if kind == LITERAL else "")


@functools.lru_cache(8192)
def _encode_small(
    kind: str, result: Operand, detail: Any, operands: tuple[int, ...], _: str
) -> bytes:
    """A function that is traced at every call gives the same instructions every time."""
    graph = pb.GraphDescriptor()
    instruction = graph.instructions.add(operands=operands)
    if kind == OP:
        instruction.op = detail.name
        instruction.attributes.MergeFrom(detail.proto.op.attributes)
    elif kind == PARAMETER:
        instruction.parameter.CopyFrom(pack_operand(result))
    elif kind == LITERAL:
        values.pack_scalar(detail, instruction.literal)
    else:
        setattr(instruction, kind, detail)
    return _as_descriptor(graph)


def _as_descriptor(graph: pb.GraphDescriptor) -> bytes:
    return pb.PrimitiveDescriptor(graph=graph).SerializeToString(deterministic=True)
