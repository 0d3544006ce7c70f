"""Describes analyses and plans in terms of the graph's own instructions."""

from deviced.common.errors import InvalidArgument
from deviced.common.graph import Graph
from deviced.common.spec import Spec
from deviced.v1 import fusion_pb2 as pb
from deviced_server.fusion.analysis import Analysis, results_of
from deviced_server.fusion.cost import CostModel
from deviced_server.fusion.nodes import GIVEN, Kind, Node, memory_of
from deviced_server.fusion.planner import FusionPlan
from deviced_server.fusion.schedule import buffer_of
from deviced_server.fusion.simplify import simplify_part


def analyse(graph: Graph, model: CostModel, *ids: int) -> pb.FusionAnalysis:
    """Analyses one instruction, or a producer and a consumer as if they were fused."""
    if max(ids) >= len(graph.instructions):
        message = f"there is no instruction {max(ids)}: the graph has {len(graph.instructions):,}"
        raise InvalidArgument(message, "BAD_INSTRUCTION")
    feeds = ids[0] in graph.instructions[ids[-1]].operands
    results = ids[-1:] if feeds else tuple(dict.fromkeys(ids[::-1]))
    part = simplify_part(graph, sorted(set(ids)), results, model.is_accelerator)
    nodes = frozenset(x for x in part.nodes if x.kind not in (*GIVEN, Kind.FLAT))
    roots = list(dict.fromkeys(part.results))
    kernel = Analysis.of(roots, nodes | set(roots))
    described = describe(graph, kernel, model)
    described.instructions[:] = sorted(set(ids))
    if any(x.kind is Kind.FLAT and memory_of(x) in nodes for x in part.nodes):
        described.obstacle = "a reshape merges its axes"
    return described


def describe(graph: Graph, kernel: Analysis, model: CostModel) -> pb.FusionAnalysis:
    ids = {each for node in kernel.nodes for each in node.origins}
    ids.update(each for node in kernel.nodes for ref in node.operands for each in ref.via)
    read = [node.type for node in kernel.reads if type(node.type) is Spec]
    written = [spec for root in kernel.roots for spec in results_of(root)]
    return pb.FusionAnalysis(
        kind=kernel.kind,
        instructions=sorted(ids),
        roots=[root.origin for root in kernel.roots],
        heroes=[_hero(graph, kernel, root) for root in kernel.roots],
        bytes_read=min(kernel.bytes_read, 2**64 - 1),
        bytes_written=kernel.bytes_written,
        flops=kernel.flops,
        smallest_input_bits=8 * min((each.dtype.itemsize for each in read), default=0),
        smallest_output_bits=8 * min((each.dtype.itemsize for each in written), default=0),
        predicted_seconds=model.seconds(kernel),
        obstacle=kernel.obstacle,
    )


def explain(graph: Graph, plan: FusionPlan, model: CostModel) -> pb.ExplainResponse:
    response = pb.ExplainResponse(analyses=plan.analyses)
    writers = {root: step for step, kernel in enumerate(plan.kernels) for root in kernel.roots}
    decisions: dict[tuple[int, int], tuple[bool, str]] = {}
    for kernel in plan.kernels:
        makers = (buffer_of(each)[0] for each in kernel.reads)
        after = sorted({writers[each] for each in makers if each in writers})
        response.kernels.add(analysis=describe(graph, kernel, model), after=after)
        for consumer in kernel.nodes:
            for ref in consumer.operands:
                producer = buffer_of(ref.node)[0]
                if producer.kind not in GIVEN and producer.origin != consumer.origin:
                    is_fused = ref.node in kernel.nodes
                    reason = _reason(plan, producer, is_fused, is_written=producer in writers)
                    decisions[producer.origin, consumer.origin] = is_fused, reason
    for (first, second), (is_fused, reason) in sorted(decisions.items()):
        response.decisions.add(producer=first, consumer=second, fused=is_fused, reason=reason)
    return response


def _reason(plan: FusionPlan, producer: Node, is_fused: bool, is_written: bool) -> str:
    if not producer.is_generated:
        return f"{producer.name} runs in a library"
    if is_fused and is_written:
        return f"it shares the loop, and is also written, as {plan.verdicts[producer]}"
    return plan.verdicts[producer]


def _hero(graph: Graph, kernel: Analysis, root: Node) -> int:
    """Returns the reduction or tiled transposition nearest to the root, or else the root."""
    transposed = set(kernel.transposed_reads())
    # Each node, with the last transposition on the way to it.
    reached: dict[Node, int | None] = {root: None}
    for node in (pending := [root]):
        if node.kind is Kind.REDUCE:
            return node.origin
        for ref in node.operands:
            turns = (x for x in ref.via if graph.instructions[x].name == "permute_dims")
            turn = next(turns, reached[node])
            if ref.node in transposed and turn is not None:
                return turn
            if ref.node in kernel.nodes and ref.node not in reached:
                reached[ref.node] = turn
                pending.append(ref.node)
    return root.origin
