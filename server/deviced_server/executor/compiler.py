"""Takes a graph all the way to machine code."""

import time
from typing import Any, NamedTuple

from deviced.common.graph import Graph
from deviced.v1 import device_pb2, fusion_pb2, primitive_pb2
from deviced_server.backends.driver import Driver
from deviced_server.fusion import report
from deviced_server.fusion.cost import CostModel
from deviced_server.fusion.planner import plan
from deviced_server.fusion.program import Program
from deviced_server.fusion.schedule import schedule
from deviced_server.fusion.simplify import simplify


class Compiled(NamedTuple):
    program: Program
    code: Any  # The driver's.
    explanation: bytes  # An ExplainResponse, if one was asked for.


def compile_graph(
    descriptor: primitive_pb2.GraphDescriptor,
    device: device_pb2.Device,
    driver: Driver,
    explains: bool,
) -> Compiled:
    graph, model = Graph.from_proto(descriptor), CostModel(device.description)
    began = time.perf_counter()
    planned = plan(simplify(graph, model), model)
    planning_seconds = time.perf_counter() - began
    program, nests = schedule(graph, planned, model)
    explanation = fusion_pb2.ExplainResponse()
    if explains:
        explanation = report.explain(graph, planned, model)
        explanation.planning_seconds = planning_seconds
        explanation.workspace_bytes = program.workspace.nbytes + program.scratch_bytes
    return Compiled(program, driver.generate(program, nests), explanation.SerializeToString())
