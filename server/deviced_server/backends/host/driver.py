"""Runs ops on the host: as the op table defines them, but FFTs through SciPy, which is faster."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from deviced.common.ops import Op, Placement
from deviced.common.ops.fourier import TRANSFORMS
from deviced.common.spec import Spec
from deviced.v1.device_pb2 import DeviceDescription
from deviced_server.backends.driver import Routine, Step
from deviced_server.fusion.program import Program

if TYPE_CHECKING:
    from deviced_server.fusion.lowering import LoopNest

# Elements read and written. An op of this size takes some tens of microseconds.
_TINY_WORK = 32_768
# Shared memory starts on a page too. A result that lay just after its operands within their pages
# would have the CPU take loads for reads of earlier stores, at a third of the speed.
_ALIGNMENT = 4096


class HostDriver:
    """LLVM is loaded with the first graph."""

    is_host = True

    def __init__(self, description: DeviceDescription) -> None:
        self._description = description
        self._cores = description.core_count
        # Even on one core, a long op must not hold up every other stream.
        self.concurrency = max(self._cores, 2)
        # They start when first needed, with the niceness of the worker that needs them.
        self._helpers = ThreadPoolExecutor(max(self._cores - 1, 1), "helper")

    def start(self, on_fault: object) -> None:
        pass

    def new_queue(self, priority: int) -> None:
        return None

    def wait(self) -> None:
        pass

    def resident(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def allocate(self, nbytes: int) -> NDArray[np.uint8]:
        block = np.empty(nbytes + _ALIGNMENT, np.uint8)
        return block[-block.ctypes.data % _ALIGNMENT :][:nbytes]

    def fingerprint(self) -> str:
        from deviced_server.backends.host import jit

        return jit.fingerprint()

    def generate(self, program: Program, nests: "Sequence[LoopNest]") -> Any:
        from deviced_server.backends.host import programs

        return programs.compile_nests(nests, self._description)

    def load(self, program: Program, code: Any) -> tuple[list[Step], int]:
        from deviced_server.backends.host import programs

        steps = programs.load(program, code, self._helpers, self.compile)
        return steps, len(code.binary)

    def compile(self, op: Op) -> Routine:
        plan = op.plan
        if not any(spec.nbytes for spec in plan.outputs):
            # NumPy can loop for hours over the other axes of an empty result.
            return Routine(plan.outputs, lambda *_, out: None, Placement.OUT, is_tiny=True)
        if op.name in TRANSFORMS:
            return Routine(plan.outputs, self._transform(op), plan.placement, plan.scratch_bytes)
        arrays = [each for each in (*op.operands, *plan.outputs) if isinstance(each, Spec)]
        work = plan.extra_work + sum(spec.size for spec in arrays)
        is_tiny = work <= _TINY_WORK or plan.placement is Placement.VIEW
        return Routine(plan.outputs, plan.compute, plan.placement, plan.scratch_bytes, is_tiny)

    def _transform(self, op: Op) -> Callable[[NDArray[Any]], Any]:
        name, options = op.name, {**op.attributes, "workers": self._cores}

        def transform(x: NDArray[Any]) -> Any:
            import scipy.fft  # Late, and on a worker: it takes 0.2 s and 25 MB.

            return getattr(scipy.fft, name)(x, **options)

        return transform
