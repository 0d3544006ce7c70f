"""Compiles a planned graph's loop nests for the host, and runs its steps."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from deviced.common.ops import Op, Placement
from deviced.common.shared_memory import bytes_of
from deviced.v1.device_pb2 import DeviceDescription
from deviced_server.backends.driver import Kernel, Slots
from deviced_server.backends.host import jit
from deviced_server.fusion.cost import CostModel
from deviced_server.fusion.llvm.emitter import emit, kernel_name
from deviced_server.fusion.llvm.layout import Target
from deviced_server.fusion.lowering import LoopNest
from deviced_server.fusion.program import Call, Generated, View


def compile_nests(nests: Sequence[LoopNest], device: DeviceDescription) -> bytes:
    target = Target(
        device.vector_bytes,
        cache_bytes=CostModel(device).shared_cache_bytes // 2,
        saturates_conversions=device.architecture != "x86_64",
    )
    return jit.compile_module(emit(nests, target))


class HostCode:
    """Turns a program's steps into functions of its slots."""

    def __init__(
        self, code: bytes, nests: int, helpers: Executor, compile_op: Callable[[Op], Kernel]
    ) -> None:
        self._library = jit.Library(code, map(kernel_name, range(nests))) if nests else None
        self._helpers = helpers
        self._compile_op = compile_op

    def generated(self, step: Generated) -> Callable[[Slots], None]:
        assert self._library is not None
        library, helpers = self._library, self._helpers
        nest, arguments, threads = step
        words = ctypes.c_uint64 * (len(arguments) + 1)

        def run(slots: Slots) -> None:
            kernel = library.kernels[nest]
            given = words(*[slots[slot].ctypes.data + offset for slot, offset in arguments])
            if threads == 1:
                kernel(given)
                return
            helping = [helpers.submit(kernel, given) for _ in range(threads - 1)]
            kernel(given)
            for each in helping:
                if not each.cancel():  # One that has not begun would find nothing left.
                    each.result()

        return run

    def call(self, step: Call) -> Callable[[Slots], None]:
        op, operands, results = step
        kernel = self._compile_op(op)

        def run(slots: Slots) -> None:
            arguments = [_resolve(slots, each) for each in operands]
            if kernel.placement is Placement.OUT:
                kernel.compute(*arguments, out=_resolve(slots, results[0]))
                return
            for slot, made in zip(results, kernel.make(*arguments), strict=True):
                assert isinstance(slot, int)
                slots[slot] = made

        return run


def _resolve(slots: Slots, view: View | int) -> Any:
    if isinstance(view, int):
        return slots[view]
    (slot, offset), (shape, dtype, _), strides = view
    return np.ndarray(shape, dtype, bytes_of(slots[slot]), offset, strides)
