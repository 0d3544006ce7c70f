"""Turns a call of `stream.run` into a command: for an op, a function, a graph or a model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from deviced.common import limits
from deviced.common.errors import InvalidArgument
from deviced.common.graph import Graph
from deviced.common.kernel import Kernel
from deviced.common.model import OnnxModel
from deviced.common.ops import OPS, Op, Operand
from deviced.common.ops.late import LateOp
from deviced.common.ops.op import arrange, op_for
from deviced.common.spec import UNKNOWN
from deviced.common.values import SCALAR_TYPES, Scalar
from deviced.objects import models, signatures
from deviced.objects.array import Array
from deviced.objects.handle import check_type
from deviced.objects.primitive import Primitive
from deviced.tracing import nests
from deviced.tracing.recording import trace_call

if TYPE_CHECKING:
    from deviced.objects.stream import Stream

_REARRANGED = {name for name, each in OPS.items() if each.takes_list or each.keyword_operands}


def run(
    stream: "Stream[Any]", op: Any, operands: tuple[Any, ...], attributes: dict[str, Any]
) -> Any:
    if isinstance(op, str):
        if op in _REARRANGED:
            operands = arrange(OPS[op], operands, attributes)
        return _queue_run(stream, op, 0, operands, attributes)
    if callable(op):
        graph, leaves, returned = trace_call(op, operands, attributes, stream.upload)
        results = _queue_run(stream, graph, 0, (*leaves, *graph.captured), {})
        return nests.rebuild(_layouts(graph)[1], iter(results), returned)
    if isinstance(getattr(op, "descriptor", op), OnnxModel):
        return _run_model(stream, op, operands, attributes)
    if isinstance(getattr(op, "descriptor", op), Kernel):
        raise InvalidArgument("a source kernel is run by `launch`", "BAD_TYPE")
    check_type(op, (Op, Graph, Primitive), "run, besides an op's name or a function,")
    if isinstance(op, Primitive):
        descriptor, held, captured = op.descriptor, op._handle_on(stream._tenancy), op._captured
        assert isinstance(descriptor, Op | Graph)
    else:
        descriptor, held, captured = op, 0, op.captured if isinstance(op, Graph) else ()
    if isinstance(descriptor, Op) and descriptor.name in _REARRANGED:
        operands = arrange(OPS[descriptor.name], operands, attributes)
    if attributes:
        message = f"{descriptor.title} has its attributes already"
        raise InvalidArgument(message, "OPERAND_MISMATCH")
    if isinstance(descriptor, Op):
        return _queue_run(stream, descriptor, held, operands, attributes)
    of_operands, of_results = _layouts(descriptor)
    nests.gather(of_operands, operands, leaves := [])
    results = _queue_run(stream, descriptor, held, (*leaves, *captured), attributes)
    return nests.rebuild(of_results, iter(results))


def _queue_run(
    stream: "Stream[Any]",
    op: str | Op | Graph,
    held: int,
    operands: Sequence[Any],
    attributes: dict[str, Any],
) -> Any:
    """Returns an op's one result, or else a tuple."""
    tenancy = stream._tenancy
    on = stream._handle or stream._live_handle()
    is_named = type(op) is str
    uploaded: list[Array] = []  # Kept until the command that names them is queued.
    described: list[Operand] = []
    inputs: list[int] = []
    scalars: list[Scalar] = []
    for operand in operands:
        if type(operand) is not Array:
            if type(operand) in SCALAR_TYPES:
                described.append(type(operand))
                scalars.append(operand)
                continue
            uploaded.append(operand := stream.upload(operand))
        if operand._tenancy is not tenancy or not operand._handle:
            operand._handle_on(tenancy)
        described.append(operand._known if is_named else operand._spec)  # An op need not wait.
        inputs.append(operand._handle)

    built: Op | LateOp | Graph
    if isinstance(op, str):
        built = (LateOp if UNKNOWN in described else op_for)(op, described, attributes)
    else:
        signatures.fit(built := op, described, scalars)
    if scalars:
        built.check_scalars(scalars)  # On the device, a bad one would fail the stream.

    specs, new_handle = built.outputs, stream._session.new_handle
    if len(specs) == 1 and type(built) is not Graph:
        result: Any = Array(tenancy, new_handle(), specs[0])
        outputs = [result._handle]
    else:
        result = tuple([Array(tenancy, new_handle(), spec) for spec in specs])
        outputs = [each._handle for each in result]
    weight = limits.COMMAND_WEIGHT + limits.OPERAND_WEIGHT * len(inputs)
    stream._queue.run(on, held or built.key, inputs, scalars, outputs, weight)
    stream._credit.spend(weight)
    return result


def _run_model(
    stream: "Stream[Any]",
    model: Primitive | OnnxModel,
    operands: tuple[Any, ...],
    keywords: dict[str, Any],
) -> dict[str, Array]:
    if isinstance(model, OnnxModel):
        raise InvalidArgument("run takes what get_or_create_primitive(model) returns", "BAD_TYPE")
    tenancy = stream._tenancy
    on, held, stream._has_model = stream._live_handle(), model._handle_on(tenancy), True
    given = models.inputs_in_order(model.inputs, operands, keywords)
    arrays = [each if type(each) is Array else stream.upload(each) for each in given]
    for (name, info), array in zip(model.inputs.items(), arrays, strict=True):
        info.check(name, array._known)
    inputs = [each._handle_on(tenancy) for each in arrays]
    results = {x: Array(tenancy, stream._session.new_handle(), UNKNOWN) for x in model.outputs}
    weight = limits.COMMAND_WEIGHT + limits.OPERAND_WEIGHT * len(inputs)
    stream._queue.run(on, held, inputs, (), [x._handle for x in results.values()], weight)
    stream._credit.spend(weight)
    return results


def _layouts(graph: Graph) -> tuple[nests.Layout, nests.Layout]:
    return nests.unpack(graph.layout, len(graph.operands), len(graph.outputs))
