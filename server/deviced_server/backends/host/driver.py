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
from deviced_server.backends.driver import Code, Kernel

if TYPE_CHECKING:
    from deviced_server.fusion.lowering import LoopNest

# Elements read and written. An op of this size takes some tens of microseconds.
_TINY_WORK = 32_768
# Shared memory starts on a page too. A result that lay just after its operands within their pages
# would have the CPU take loads for reads of earlier stores, at a third of the speed.
_ALIGNMENT = 4096


class HostDriver:
    """LLVM is loaded with the first graph."""

    def __init__(self, description: DeviceDescription) -> None:
        self._description = description
        self._cores = description.core_count
        # They start when first needed, with the niceness of the worker that needs them.
        self._helpers = ThreadPoolExecutor(max(self._cores - 1, 1), "helper")

    @property
    def concurrency(self) -> int:
        # Even on one core, a long op must not hold up every other stream.
        return max(self._cores, 2)

    def allocate(self, nbytes: int) -> NDArray[np.uint8]:
        block = np.empty(nbytes + _ALIGNMENT, np.uint8)
        return block[-block.ctypes.data % _ALIGNMENT :][:nbytes]

    def fingerprint(self) -> str:
        from deviced_server.backends.host import jit

        return jit.fingerprint()

    def generate(self, nests: "Sequence[LoopNest]") -> bytes:
        from deviced_server.backends.host import programs

        return programs.compile_nests(nests, self._description)

    def load(self, code: bytes, nests: int) -> Code:
        from deviced_server.backends.host import programs

        return programs.HostCode(code, nests, self._helpers, self.compile)

    def compile(self, op: Op) -> Kernel:
        plan = op.plan
        if not any(spec.nbytes for spec in plan.outputs):
            # NumPy can loop for hours over the other axes of an empty result.
            return Kernel(plan.outputs, lambda *_, out: None, Placement.OUT, is_tiny=True)
        if op.name in TRANSFORMS:
            return Kernel(plan.outputs, self._transform(op), plan.placement, plan.scratch_bytes)
        arrays = [each for each in (*op.operands, *plan.outputs) if isinstance(each, Spec)]
        work = plan.extra_work + sum(spec.size for spec in arrays)
        is_tiny = work <= _TINY_WORK or plan.placement is Placement.VIEW
        return Kernel(plan.outputs, plan.compute, plan.placement, plan.scratch_bytes, is_tiny)

    def _transform(self, op: Op) -> Callable[[NDArray[Any]], Any]:
        name, options = op.name, {**op.attributes, "workers": self._cores}

        def transform(x: NDArray[Any]) -> Any:
            import scipy.fft  # Late, and on a worker: it takes 0.2 s and 25 MB.

            return getattr(scipy.fft, name)(x, **options)

        return transform
