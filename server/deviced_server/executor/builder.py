"""Builds graphs and kernels: from the disk cache, in this process, or in a child. It blocks."""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

import deviced.common
import deviced_server
from deviced.common.errors import Error, FailedPrecondition, Unimplemented
from deviced.common.graph import Graph
from deviced.common.kernel import Kernel
from deviced.v1 import error_pb2, fusion_pb2
from deviced.v1.primitive_pb2 import GraphDescriptor
from deviced_server.backends.accelerator.driver import AcceleratorDriver
from deviced_server.backends.driver import Driver
from deviced_server.executor import link_pb2
from deviced_server.executor.compiler import Compiled, compile_graph
from deviced_server.executor.disk_cache import DiskCache
from deviced_server.executor.graphs import LoadedGraph
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.process import run_compiler
from deviced_server.executor.rehearsal import rehearsal
from deviced_server.executor.sandbox import Sandbox
from deviced_server.executor.source_kernels import SourceKernel
from deviced_server.executor.work import Launch
from deviced_server.fusion import report
from deviced_server.fusion.analysis_cache import AnalysisCache
from deviced_server.fusion.cost import CostModel

T = TypeVar("T")


class Builder:
    def __init__(self, driver: Driver, opening: link_pb2.Open, sandbox: Sandbox | None) -> None:
        self._sandbox = sandbox
        self._driver = driver
        self._device = opening.device
        description = type(self._device.description)()
        description.CopyFrom(self._device.description)
        # These drift from one start to the next, and a plan for nearly the same speeds is as good.
        description.clock_hz = description.memory_bandwidth = 0
        parts = [driver.fingerprint(), description, sys.version, np.__version__, _source_digest()]
        directory = Path(os.fsdecode(opening.cache_directory))
        self._disk = DiskCache(directory, opening.cache_bytes, "\n".join(map(str, parts)))

    def graph(
        self, graph: GraphDescriptor, key: bytes, in_child: bool, name: str = "the graph"
    ) -> tuple[Primitive, bool]:
        """Also returns whether it came from the disk, as `kernel` does."""
        return self._through_disk(
            key,
            lambda: self._compile(graph, in_child, explains=False),
            lambda compiled: LoadedGraph(compiled, self._driver, name),
        )

    def kernel(self, kernel: Kernel, key: bytes) -> tuple[Primitive, bool]:
        if not isinstance(driver := self._driver, AcceleratorDriver):
            raise Unimplemented(
                "the host runs no source kernels; use gpu:0 or opencl:0", "UNSUPPORTED"
            )
        if (sandbox := self._sandbox) is None:
            raise FailedPrecondition(
                "a source kernel needs get_or_create_executor(device, sandbox=True)",
                "NEEDS_SANDBOX",
            )
        platform, device = driver.platform, self._device.description
        return self._through_disk(
            key,
            lambda: platform.compile_kernel(kernel),
            lambda compiled: SourceKernel(kernel.name, compiled, platform, device, sandbox),
        )

    def _through_disk(
        self, key: bytes, make: Callable[[], T], load: Callable[[T], Primitive]
    ) -> tuple[Primitive, bool]:
        # The directory is as private as it must be for the machine code in it.
        if (stored := self._disk.get(key)) is not None:
            return load(pickle.loads(stored)), True
        primitive = load(compiled := make())
        self._disk.put(key, pickle.dumps(compiled))
        return primitive, False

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
