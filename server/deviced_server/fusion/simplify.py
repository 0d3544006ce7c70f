"""Turns a graph's instructions into nodes, without dead code or repeated subexpressions."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from deviced.common import graph as graphs
from deviced.common.graph import Graph, Instruction
from deviced.common.ops import Op, Placement
from deviced.common.spec import Spec
from deviced_server.fusion import counting, elementwise, reductions
from deviced_server.fusion.cost import CostModel
from deviced_server.fusion.indices import strides_of
from deviced_server.fusion.network import NeedsLibrary, Network
from deviced_server.fusion.nodes import GIVEN, Kind, Node, Ref, memory_of
from deviced_server.fusion.reductions import Cutting

_MOST_VIA = 16  # Bounds the work on a long chain of views; it only shortens reports.
# What these give where there is no element to work on.
_OF_NOTHING = {
    **dict.fromkeys(["sum", "any", "count_nonzero", "matmul", "cumulative_sum"], 0.0),
    **dict.fromkeys(["prod", "all", "cumulative_prod"], 1.0),
    **dict.fromkeys(["mean", "var", "std"], np.nan),
}


@dataclass(frozen=True)
class Simplified:
    nodes: list[Node]  # Those that the results need, operands first.
    results: list[Node]  # Each has its result's elements in order, in memory of its own.


def simplify(graph: Graph, model: CostModel) -> Simplified:
    needed = set(graph.results)
    for instruction in reversed(graph.instructions):
        if instruction.id in needed:
            needed.update(instruction.operands)
    return simplify_part(graph, sorted(needed), graph.results, model.is_accelerator, model.cutting)


def simplify_part(
    graph: Graph,
    chosen: Iterable[int],
    results: Sequence[int],
    is_for_accelerator: bool,
    cutting: Cutting | None = None,
) -> Simplified:
    """The results of instructions that are not chosen count as given."""
    net, refs = Network(is_for_accelerator), dict[int, Ref]()

    def ref_to(number: int) -> Ref:
        if number not in refs:
            net.origin, given = number, graph.instructions[number]
            is_fixed = given.kind in (graphs.LITERAL, graphs.CONSTANT)
            refs[number] = _leaf(net, given if is_fixed else given._replace(kind=graphs.PARAMETER))
        return refs[number]

    for number in chosen:
        instruction = graph.instructions[number]
        operands = list(map(ref_to, instruction.operands))
        net.origin = number
        refs[number] = _spell(net, instruction, operands, cutting)
    owners = []
    for number in results:
        net.origin = number
        owners.append(_owner(net, refs[number]))
    return Simplified(_reachable(owners), owners)


def _leaf(net: Network, instruction: Instruction) -> Ref:
    number, kind, result, detail, _ = instruction
    if kind == graphs.CONSTANT:
        return net.constant(detail)
    if kind == graphs.LITERAL:
        return net.add(Kind.CONSTANT, kind, result, (), detail, repr(detail))
    return net.add(Kind.PARAMETER, kind, result, (), number)


def _spell(
    net: Network, instruction: Instruction, operands: list[Ref], cutting: Cutting | None
) -> Ref:
    number, kind, result, detail, _ = instruction
    if kind == graphs.ARITHMETIC:
        return net.add(Kind.SCALAR, detail, result, operands)
    if kind == graphs.PICK:
        return net.add(Kind.PICK, kind, result, operands, detail)
    if kind != graphs.OP:
        return _leaf(net, instruction)
    if type(result) is Spec and result.nbytes:
        if not all(each.size for each in operands):
            if detail.name in _OF_NOTHING:
                value = _of_nothing(net, detail)
                return value.broadcast(result.shape)._replace(via=(number,))
        elif (view := _view(net, detail, operands)) is not None:
            return view._replace(via=(*view.via[-_MOST_VIA:], number))
        else:
            with contextlib.suppress(NeedsLibrary):
                computed = _compute(net, detail, operands, cutting)
                return net.convert(computed, result.dtype).broadcast(result.shape)
    given = [x if _library_takes(net, detail, x) else net.copy(x) for x in operands]
    return net.add(Kind.LIBRARY, detail.name, result, given, detail)


def _of_nothing(net: Network, op: Op) -> Ref:
    has_divisor = op.attributes.get("correction", 0) < 0  # Then a variance is not 0 / 0.
    with np.errstate(all="ignore"):
        value = np.array(0.0 if has_divisor else _OF_NOTHING[op.name])
        return net.constant(value.astype(op.outputs[0].dtype))


def _compute(net: Network, op: Op, operands: list[Ref], cutting: Cutting | None) -> Ref:
    if op.name in reductions.OPS:
        return reductions.spell(net, op, operands[0], cutting)
    if op.name in counting.OPS:
        return counting.spell(net, op)
    return elementwise.spell(net, op, operands)


def _library_takes(net: Network, op: Op, x: Ref) -> bool:
    """Says whether it takes this operand as it lies, without a contiguous copy."""
    if x.is_number or not x.size:
        return True
    if memory_of(x.node).kind is Kind.SCALAR:  # It is not in the device's memory.
        return False
    if x.is_contiguous:
        return True
    strides = [
        n for n, size in zip(strides_of(x.place, len(x.shape)), x.shape, strict=True) if size > 1
    ]
    if op.name == "matmul":  # BLAS takes a matrix by rows or by columns.
        return min(strides) > 0 and 1 in strides[-min(len(x.shape), 2) :]
    if net.is_for_accelerator:
        return op.name in ("concat", "stack") and net.has("convert", op.outputs[0].dtype)
    return strides[-1] in (-1, 0, 1, 2)  # Across rows, our tiles and a second pass are quicker.


def _view(net: Network, op: Op, operands: list[Ref]) -> Ref | None:
    (result,), attributes = op.outputs, op.plan.attributes
    match op.name, operands:
        case _, [x, *_] if op.plan.placement is Placement.VIEW:
            return net.reshape(x, result.shape)
        case "permute_dims", [x]:
            return x.permuted(attributes["axes"])
        case "broadcast_to", [x]:
            return x.broadcast(result.shape)
        case "slice", [x]:
            return x.sliced(attributes["key"])
        case "flip", [x]:
            steps = (-1 if axis in attributes["axis"] else 1 for axis in range(result.ndim))
            return x.sliced(tuple(slice(None, None, step) for step in steps))
        case "astype", [x] if x.dtype == result.dtype:
            return x
        case "zeros" | "empty" | "ones", []:
            return net.constant(np.array(op.name == "ones", result.dtype)).broadcast(result.shape)
        case "full", [value]:
            with contextlib.suppress(NeedsLibrary):
                typing = "cast" if value.node.type is float else "exact"
                return net.convert(value, result.dtype, typing).broadcast(result.shape)
    return None


def _owner(net: Network, result: Ref) -> Node:
    node = result.node
    if result.is_number:  # An op with several results, which only an analysis asks for.
        return node
    is_all_of_it = result.is_contiguous and result.size == node.spec.size
    if is_all_of_it and memory_of(node).kind not in GIVEN:
        memory_of(node).origins.extend(result.via)
        return memory_of(node)
    return net.copy(result).node


def _reachable(results: list[Node]) -> list[Node]:
    found, unvisited = set(results), list(results)
    while unvisited:
        for operand in unvisited.pop().operands:
            if operand.node not in found:
                found.add(operand.node)
                unvisited.append(operand.node)
    return sorted(found, key=lambda node: node.id)
