"""Compiles a planned graph's loop nests for the host, and runs its steps."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from deviced.common.ops import Op, Placement
from deviced.common.shared_memory import bytes_of
from deviced.v1.device_pb2 import DeviceDescription
from deviced_server.backends.driver import Routine, Slots, Step
from deviced_server.backends.host import jit
from deviced_server.fusion.cost import CostModel
from deviced_server.fusion.llvm.emitter import emit, kernel_name
from deviced_server.fusion.llvm.layout import Target
from deviced_server.fusion.lowering import LoopNest
from deviced_server.fusion.program import Call, Generated, Program, View


class Code(NamedTuple):
    binary: bytes
    symbols: list[str]


def compile_nests(nests: Sequence[LoopNest], device: DeviceDescription) -> Code:
    target = Target(
        device.vector_bytes,
        cache_bytes=CostModel(device).shared_cache_bytes // 2,
        saturates_conversions=device.architecture != "x86_64",
    )
    binary = jit.compile_module(emit(nests, target)) if nests else b""
    return Code(binary, list(map(kernel_name, range(len(nests)))))


def load(
    program: Program, code: Code, helpers: Executor, compile_op: Callable[[Op], Routine]
) -> list[Step]:
    library = functools.cache(lambda: jit.Library(*code))  # A program may have no kernel of ours.
    return [
        _generated(work, library(), helpers)
        if isinstance(work, Generated)
        else _call(work, compile_op(work.op))
        for work, _ in program.steps
    ]


def _generated(work: Generated, library: jit.Library, helpers: Executor) -> Step:
    nest, arguments, threads = work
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


def _call(call: Call, routine: Routine) -> Step:
    _, operands, results = call

    def run(slots: Slots) -> None:
        arguments = [_resolve(slots, each) for each in operands]
        if routine.placement is Placement.OUT:
            routine.compute(*arguments, out=_resolve(slots, results[0]))
            return
        for slot, made in zip(results, routine.make(*arguments), strict=True):
            assert isinstance(slot, int)
            slots[slot] = made

    return run


def _resolve(slots: Slots, view: View | int) -> Any:
    if isinstance(view, int):
        return slots[view]
    (slot, offset), (shape, dtype, _), strides = view
    return np.ndarray(shape, dtype, bytes_of(slots[slot]), offset, strides)
