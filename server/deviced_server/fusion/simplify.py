"""Turns a graph's instructions into nodes, without dead code or repeated subexpressions."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from deviced.common import graph as graphs
from deviced.common.graph import Graph, Instruction
from deviced.common.ops import Op
from deviced.common.spec import Spec
from deviced_server.fusion import elementwise, reductions
from deviced_server.fusion.network import NeedsLibrary, Network
from deviced_server.fusion.nodes import GIVEN, Kind, Node, Ref, memory_of
from deviced_server.fusion.reductions import Staging

_MOST_VIA = 16  # Bounds the work on a long chain of views; it only shortens reports.


@dataclass(frozen=True)
class Simplified:
    nodes: list[Node]  # Those that the results need, operands first.
    results: list[Node]  # Each has its result's elements in order, in memory of its own.


def simplify(graph: Graph, staging: Staging | None) -> Simplified:
    needed = set(graph.results)
    for instruction in reversed(graph.instructions):
        if instruction.id in needed:
            needed.update(instruction.operands)
    return simplify_part(graph, sorted(needed), graph.results, staging)


def simplify_part(
    graph: Graph, chosen: Iterable[int], results: Sequence[int], staging: Staging | None = None
) -> Simplified:
    """The results of instructions that are not chosen count as given."""
    net, refs = Network(), dict[int, Ref]()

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
        refs[number] = _spell(net, instruction, operands, staging)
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
    net: Network, instruction: Instruction, operands: list[Ref], staging: Staging | None
) -> Ref:
    number, kind, result, detail, _ = instruction
    if kind == graphs.ARITHMETIC:
        return net.add(Kind.SCALAR, detail, result, operands)
    if kind == graphs.PICK:
        return net.add(Kind.PICK, kind, result, operands, detail)
    if kind != graphs.OP:
        return _leaf(net, instruction)
    if type(result) is Spec and result.nbytes and all(each.size for each in operands):
        if (view := _view(net, detail, operands)) is not None:
            return view._replace(via=(*view.via[-_MOST_VIA:], number))
        with contextlib.suppress(NeedsLibrary):
            if detail.name in reductions.FOLDS:
                return reductions.spell(net, detail, operands[0], staging)
            return elementwise.spell(net, detail, operands).broadcast(result.shape)
    return net.add(Kind.LIBRARY, detail.name, result, operands, detail)


def _view(net: Network, op: Op, operands: list[Ref]) -> Ref | None:
    (result,), attributes = op.outputs, op.plan.attributes
    match op.name, operands:
        case "reshape" | "expand_dims" | "squeeze", [x]:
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
                if value.node.type is not float or result.dtype.kind == "f":
                    return net.convert(value, result.dtype).broadcast(result.shape)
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
