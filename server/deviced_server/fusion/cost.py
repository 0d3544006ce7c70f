"""Predicts a kernel's time from its analysis and the device's description."""

import math

from deviced.common.ops.fourier import TRANSFORMS
from deviced.v1 import device_pb2
from deviced.v1 import fusion_pb2 as pb
from deviced_server.fusion.analysis import Analysis
from deviced_server.fusion.nodes import Kind, Node
from deviced_server.fusion.reductions import Cutting

_WAKING_SECONDS = 60e-6  # To have the host's other threads join a kernel.
_LOAD_COST = 0.5
_TILING_COST = 40.0  # For each element of a transposition.
_ROW_COST = 12  # The instructions that begin and end one row of a reduction.
# How much of the shorter of computing and moving data hides behind the longer.
_OVERLAP = 0.7
# A core's share of the bandwidth grows by these factors in its own cache, and in the shared one.
_PRIVATE_CACHE_GAIN, _SHARED_CACHE_GAIN = 4.0, 2.0
_DEFAULT_CACHE_BYTES = 1 << 20
_MATMUL_FLOPS_PER_LANE = 3.6  # Of the 4 that two multiply-add units give in a cycle.
_LIBRARY_CYCLES = 2.0  # For each element of a library call that has no better estimate.
_CYCLES_PER_HALVING = {"sort": 0.6, "argsort": 4.0, "fft": 0.3}


class CostModel:
    def __init__(self, device: device_pb2.DeviceDescription) -> None:
        self.cores = device.core_count
        self.vector_bytes = device.vector_bytes
        sizes = {each.level: each.size_bytes for each in device.caches}
        self.private_cache_bytes = sizes.get(2, _DEFAULT_CACHE_BYTES)
        self.shared_cache_bytes = max(sizes.values(), default=_DEFAULT_CACHE_BYTES)
        self._clock = device.clock_hz
        self._bandwidth_per_core = device.memory_bandwidth / self.cores
        self.is_accelerator = device.max_block_threads > 0
        if self.is_accelerator:
            self._launch, self._waking, self._instructions_per_cycle = 10e-6, 0.0, 1.0
            self.private_cache_bytes = 0  # Nothing stays in it from one kernel to the next.
            self.cutting = Cutting(1 << 16, 4 * self.cores, 1 << 13, column_bytes=0, depth=32)
        else:
            self._launch, self._waking, self._instructions_per_cycle = 4e-6, _WAKING_SECONDS, 2.5
            cache = self.private_cache_bytes
            self.cutting = Cutting(cache, 4 * self.cores, 1 << 14, cache // 8, depth=16)

    def seconds(self, kernel: Analysis) -> float:
        if kernel.kind == pb.EMITTER_KIND_LIBRARY:
            return self._launch + self._library_seconds(kernel)
        alone = self._seconds_on_one_core(kernel)
        shared = alone / min(self.cores, kernel.outer_points) + self._waking
        return self._launch + min(alone, shared)

    def threads(self, kernel: Analysis) -> int:
        """Returns how many threads repay their waking."""
        worthwhile = int(self._seconds_on_one_core(kernel) / (1.5 * _WAKING_SECONDS))
        return max(1, min(self.cores, kernel.outer_points, worthwhile))

    def _seconds_on_one_core(self, kernel: Analysis) -> float:
        lanes = self.vector_bytes / kernel.widest
        instructions = (kernel.work + _LOAD_COST * kernel.accesses) / lanes
        if kernel.kind == pb.EMITTER_KIND_TRANSPOSE:
            instructions += _TILING_COST * kernel.outer_points / lanes
        elif kernel.inner:
            instructions += min(_ROW_COST * kernel.outer_points, instructions)
        return _together(
            instructions / self._instructions_per_cycle / self._clock, self._moving(kernel)
        )

    def _moving(self, kernel: Analysis) -> float:
        moved = kernel.bytes_read + kernel.bytes_written
        gain = 1.0
        if moved <= self.private_cache_bytes:
            gain = _PRIVATE_CACHE_GAIN
        elif moved <= self.shared_cache_bytes // 2:
            gain = _SHARED_CACHE_GAIN
        return moved / (gain * self._bandwidth_per_core)

    def _library_seconds(self, kernel: Analysis) -> float:
        node: Node = next(iter(kernel.roots))
        cycles, cores = _LIBRARY_CYCLES * kernel.flops, 1
        family = "fft" if node.name in TRANSFORMS else node.name
        if node.kind is Kind.LIBRARY and family == "matmul" and node.spec.dtype.char in "fdFD":
            lanes = self.vector_bytes / kernel.widest
            cycles, cores = kernel.flops / lanes / _MATMUL_FLOPS_PER_LANE, self.cores
        elif node.kind is Kind.LIBRARY and family in _CYCLES_PER_HALVING:
            length = node.operands[0].shape[node.detail.attributes.get("axis", -1)]
            cycles = kernel.flops * math.log2(length + 1) * _CYCLES_PER_HALVING[family]
        elif family in ("concat", "stack", "astype", "full"):
            cycles = 0
        cores = self.cores if self.is_accelerator else cores
        return _together(cycles / self._clock, self._moving(kernel)) / cores


def _together(computing: float, moving: float) -> float:
    return computing + moving - _OVERLAP * min(computing, moving)
