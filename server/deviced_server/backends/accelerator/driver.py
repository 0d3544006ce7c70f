"""Runs every op and graph on an accelerator, as generated kernels and its library's calls."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deviced.common.errors import InvalidArgument, Unimplemented
from deviced.common.ops import Op, Placement
from deviced.common.ops.fourier import TRANSFORMS
from deviced.common.ops.shaping import out_of_bounds
from deviced.common.shared_memory import bytes_of
from deviced.common.spec import Spec
from deviced.v1.device_pb2 import Device
from deviced_server.backends.accelerator.platform import (
    Argument,
    Geometry,
    OnFault,
    Platform,
    Queue,
    current_queue,
)
from deviced_server.backends.driver import Routine, Slots, Step
from deviced_server.backends.memory import Buffer
from deviced_server.fusion.clike import nests as emitter
from deviced_server.fusion.clike.calls import Launch, launches_for
from deviced_server.fusion.clike.expressions import BAD_INDEX
from deviced_server.fusion.clike.source import THREADS, module
from deviced_server.fusion.lowering import LoopNest
from deviced_server.fusion.program import Call, Generated, Program

# Each waits for one stream's command, so this many streams overlap on the device.
_WAITING_THREADS = 8
_SORTS = ("sort", "argsort", "top_k")


class Code(NamedTuple):
    binary: bytes
    # For each step, its launches without their text, or None for a library's call.
    launches: list[list[Launch] | None]


class AcceleratorDriver:
    is_host = False
    concurrency = _WAITING_THREADS

    def __init__(self, platform: Platform, device: Device) -> None:
        self.platform = platform
        self._device = device
        self._faults = threading.local()

    def start(self, on_fault: OnFault) -> None:
        self.platform.on_fault = on_fault
        self.platform.start()

    def fingerprint(self) -> str:
        return self.platform.fingerprint()

    def allocate(self, nbytes: int) -> Buffer:
        return self.platform.buffer(nbytes)

    def resident(self, array: NDArray[Any]) -> Buffer:
        return self.platform.buffer_of(array)

    def new_queue(self, priority: int) -> Queue:
        return self.platform.new_queue(priority)

    def wait(self) -> None:
        current_queue().finish()

    def compile(self, op: Op) -> Routine | None:
        if op.plan.placement is Placement.VIEW:
            return Routine(op.outputs, lambda buffer: buffer, Placement.VIEW, is_tiny=True)
        return None

    def generate(self, program: Program, nests: Sequence[LoopNest]) -> Code:
        sources = list(map(emitter.emit, nests))
        steps = [
            [Launch(sources[work.nest], work.arguments)]
            if isinstance(work, Generated)
            else self._launches(work)
            for work, _ in program.steps
        ]
        kernels = [each.kernel for step in steps for each in step or ()]
        if any(each.uses_double for each in kernels):
            self._need("float64", "this work")
        binary = self.platform.compile(module(self.platform.dialect, kernels)) if kernels else b""
        return Code(
            binary,
            [
                step and [x._replace(kernel=x.kernel._replace(text="")) for x in step]
                for step in steps
            ],
        )

    def load(self, program: Program, code: Code) -> tuple[list[Step], int]:
        names = list(dict.fromkeys(x.kernel.name for step in code.launches for x in step or ()))
        functions = dict(
            zip(names, self.platform.load(code.binary, names) if names else [], strict=True)
        )
        steps: list[Step] = []
        for (work, _), launches in zip(program.steps, code.launches, strict=True):
            if launches is None:
                assert isinstance(work, Call)
                steps.append(self.platform.library(work))
            else:
                op = work.op if isinstance(work, Call) else None
                steps.append(
                    partial(self._run, [(functions[x.kernel.name], x) for x in launches], op)
                )
        return steps, len(code.binary)

    def _launches(self, call: Call) -> list[Launch] | None:
        launches = launches_for(call)
        if launches is None:
            self._need(_library_for(call.op), call.op.name)
        return None if launches and self.platform.prefers_library(call) else launches

    def _need(self, feature: str | None, user: str) -> None:
        if feature in self._device.description.lacks:
            message = f"{self._device.name} lacks {feature}, which {user} needs"
            raise Unimplemented(message, "DEVICE_LACKS", feature=feature)

    def _run(self, launches: list[tuple[Any, Launch]], op: Op | None, slots: Slots) -> None:
        queue = current_queue()
        for function, (kernel, places) in launches:
            arguments: list[Argument] = []
            for position, (slot, offset) in enumerate(places):
                is_scalar = position in kernel.scalars
                arguments += (
                    [slots[slot].tobytes()] if is_scalar else [slots[slot], np.uint64(offset)]
                )
            if kernel.can_fault:
                queue.zero(fault := self._fault_buffer(), fault.nbytes)
                arguments.append(fault)
            queue.launch(function, arguments, Geometry((kernel.blocks,), (THREADS,)))
            if kernel.can_fault:
                queue.finish()
                self._raise_any_fault(fault, op)

    def _fault_buffer(self) -> Buffer:
        if not hasattr(self._faults, "buffer"):
            self._faults.buffer = self.allocate(16)
        buffer: Buffer = self._faults.buffer
        return buffer

    def _raise_any_fault(self, fault: Buffer, op: Op | None) -> None:
        self.platform.read(fault.handle, 0, bytes_of(words := np.empty(2, np.int64)))
        if words[0] == BAD_INDEX:
            assert op is not None
            x, indices = op.operands
            assert isinstance(x, Spec)
            assert isinstance(indices, Spec)
            raise out_of_bounds(int(words[1].astype(indices.dtype)), x.shape, op.attributes["axis"])
        if words[0]:
            raise InvalidArgument("integers to negative integer powers are not allowed", "BAD_OP")


def _library_for(op: Op) -> str | None:
    """Returns the feature, of those that a device may lack, without which this op cannot run."""
    if op.name in _SORTS:
        return "sort"
    if op.name in TRANSFORMS:
        return "fft"
    types = (x.dtype if isinstance(x, Spec) else np.dtype(x) for x in (*op.operands, *op.outputs))
    return "complex" if any(each.kind == "c" for each in types) else None
