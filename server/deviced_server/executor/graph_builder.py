"""Builds graphs: from the disk cache, in this process, or in a child. Its methods block."""

import hashlib
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np

import deviced.common
import deviced_server
from deviced.common.errors import Error
from deviced.common.graph import Graph
from deviced.v1 import error_pb2, fusion_pb2
from deviced.v1.primitive_pb2 import GraphDescriptor
from deviced_server.backends.driver import Driver
from deviced_server.executor import link_pb2
from deviced_server.executor.compiler import Compiled, compile_graph
from deviced_server.executor.disk_cache import DiskCache
from deviced_server.executor.graphs import LoadedGraph
from deviced_server.executor.process import run_compiler
from deviced_server.executor.rehearsal import rehearsal
from deviced_server.executor.work import Launch
from deviced_server.fusion import report
from deviced_server.fusion.analysis_cache import AnalysisCache
from deviced_server.fusion.cost import CostModel


class GraphBuilder:
    def __init__(self, driver: Driver, opening: link_pb2.Open) -> None:
        self._driver = driver
        self._device = opening.device
        description = type(self._device.description)()
        description.CopyFrom(self._device.description)
        # These drift from one start to the next, and a plan for nearly the same speeds is as good.
        description.clock_hz = description.memory_bandwidth = 0
        parts = [driver.fingerprint(), description, sys.version, np.__version__, _source_digest()]
        directory = Path(os.fsdecode(opening.cache_directory))
        self._disk = DiskCache(directory, opening.cache_bytes, "\n".join(map(str, parts)))

    def build(self, descriptor: GraphDescriptor, in_child: bool) -> tuple[LoadedGraph, bool]:
        """Also returns whether it came from the disk."""
        key = descriptor.SerializeToString(deterministic=True)
        # The directory is as private as it must be for the machine code in it.
        if (stored := self._disk.get(key)) is not None:
            return LoadedGraph(pickle.loads(stored), self._driver), True
        compiled = self._compile(descriptor, in_child, explains=False)
        loaded = LoadedGraph(compiled, self._driver)
        self._disk.put(key, pickle.dumps(compiled))
        return loaded, False

    def explain(
        self, descriptor: GraphDescriptor, in_child: bool
    ) -> tuple[LoadedGraph, fusion_pb2.ExplainResponse]:
        compiled = self._compile(descriptor, in_child, explains=True)
        explanation = fusion_pb2.ExplainResponse.FromString(compiled.explanation)
        return LoadedGraph(compiled, self._driver), explanation

    def rehearsal(self, graph: LoadedGraph, seconds: dict[int, float]) -> Launch:
        return rehearsal(graph, self._driver, seconds)

    def analyses(
        self, descriptor: GraphDescriptor, capacity: int
    ) -> AnalysisCache[fusion_pb2.FusionAnalysis]:
        graph, model = Graph.from_proto(descriptor), CostModel(self._device.description)
        return AnalysisCache(partial(report.analyse, graph, model), capacity)

    def _compile(self, descriptor: GraphDescriptor, in_child: bool, explains: bool) -> Compiled:
        if not in_child:
            return compile_graph(descriptor, self._device, self._driver, explains)
        request = pickle.dumps((descriptor, self._device, explains))
        outcome: Compiled | error_pb2.Error = pickle.loads(run_compiler(request))
        if isinstance(outcome, error_pb2.Error):
            raise Error.from_proto(outcome)
        return outcome


def _source_digest() -> str:
    """An entry is good only for the code that made it, whatever its version number says."""
    digest = hashlib.sha256()
    for package in (deviced.common, deviced_server):
        for file in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
