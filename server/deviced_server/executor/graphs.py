"""A compiled graph, loaded: its steps, its launch, and a rehearsal that times each step."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from deviced.common.errors import Error
from deviced.common.ops import Operand, Placement, arithmetic
from deviced.common.spec import Spec
from deviced_server.backends.driver import Code, Driver, Kernel, Slots
from deviced_server.executor.compiler import Compiled
from deviced_server.executor.memory import MemoryPool
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.work import Array, Launch
from deviced_server.fusion.program import Arithmetic, Call, Generated, Program

_TINY_SECONDS = 30e-6
# The loader's own objects, and the pages to which it rounds code up.
_CODE_BYTES = 128 << 10
_BYTES_PER_STEP = 2048
_PATTERN = 4099
_REHEARSALS, _REHEARSAL_SECONDS = 5, 1.0


class LoadedGraph(Primitive):
    def __init__(self, compiled: Compiled, driver: Driver) -> None:
        self._allocate = driver.allocate
        self.program = program = compiled.program
        code = driver.load(compiled.code, compiled.nests)
        steps = self.steps = [(_function_for(work, code), frees) for work, frees in program.steps]
        scratch_bytes = program.workspace.nbytes + program.scratch_bytes
        is_tiny = program.predicted_seconds < _TINY_SECONDS
        # It does not refer to this object, so that no cycle delays the freeing of the code.
        kernel = Kernel(
            program.results, partial(_run, steps), Placement.OUT, scratch_bytes, is_tiny
        )
        super().__init__("the graph", program.operands, kernel)
        constants = sum(getattr(each, "nbytes", 0) for each in program.constants)
        self.size_bytes += (
            _CODE_BYTES + len(compiled.code) + constants + _BYTES_PER_STEP * len(steps)
        )
        self.new_launch = partial(GraphLaunch, program)

    def rehearsal(self, seconds: list[float]) -> Launch:
        """Returns a launch that runs on stand-ins, and appends each step's best time."""
        program = self.program
        specs = [each for each in program.operands if isinstance(each, Spec)]

        def rehearse(slots: Slots) -> None:
            slots[: len(program.operands)] = map(self._stand_in, program.operands)
            deadline = time.perf_counter() + _REHEARSAL_SECONDS
            seconds.extend([math.inf] * len(self.steps))
            for turn in range(_REHEARSALS):
                if turn > 1 and time.perf_counter() > deadline:
                    break
                for number, (function, frees) in enumerate(self.steps):
                    began = time.perf_counter()
                    try:
                        _run([(function, frees)], slots)
                    except (Error, ValueError, OverflowError):  # The stand-ins do not suit it.
                        break
                    seconds[number] = min(seconds[number], time.perf_counter() - began)

        scratch_bytes = self.kernel.scratch_bytes + sum(each.nbytes for each in specs)
        kernel = Kernel(program.results, rehearse, Placement.OUT, scratch_bytes)
        return self.new_launch(
            kernel, (), [None] * len(program.operands), list(map(Array, program.results))
        )

    def _stand_in(self, operand: Operand) -> Any:
        """Floats at which the common functions are defined, and integers that are valid indices."""
        if not isinstance(operand, Spec):
            return {float: 0.5, complex: 0.5j, int: 1, bool: True}.get(operand)
        pattern = np.random.default_rng(0).uniform(0.1, 0.9, _PATTERN).astype(operand.dtype)
        flat = self._allocate(operand.nbytes).view(operand.dtype)
        whole = operand.size - operand.size % _PATTERN
        flat[:whole].reshape(-1, _PATTERN)[:], flat[whole:] = (
            pattern,
            pattern[: operand.size - whole],
        )
        return flat


class GraphLaunch(Launch):
    __slots__ = ("_program", "_workspace")

    def __init__(self, program: Program, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._program = program

    def _take_memory(self, pool: MemoryPool) -> None:
        program = self._program
        self._scratch = pool.claim(self.kernel.scratch_bytes - program.workspace.nbytes)
        self._workspace = Array(program.workspace)
        self._workspace.allocate(pool)
        for position, result in enumerate(self.results):
            if position in program.repeats:
                result.allocation = self.results[program.repeats[position]].allocation
            elif position in program.made_by_library:
                result.allocation = pool.claim(result.spec.nbytes)
            else:
                result.allocate(pool)

    def drop_memory(self) -> None:
        super().drop_memory()
        with contextlib.suppress(AttributeError):
            del self._workspace

    def _compute(self, slots: Slots) -> None:
        program, first = self._program, len(slots)
        slots += [getattr(each, "data", None) for each in self.results]
        slots += (self._workspace.data, *program.constants)
        self.kernel.compute(slots)
        for position, result in enumerate(self.results):
            source = program.repeats.get(position, position)
            result.data = slots[first + source].reshape(result.spec.shape)


def _run(steps: Sequence[tuple[Callable[[Slots], None], tuple[int, ...]]], slots: Slots) -> None:
    for function, frees in steps:
        function(slots)
        for slot in frees:
            slots[slot] = None


def _function_for(work: Generated | Call | Arithmetic, code: Code) -> Callable[[Slots], None]:
    if isinstance(work, Generated):
        return code.generated(work)
    if isinstance(work, Call):
        return code.call(work)
    operator, kind, operands, result = work

    def calculate(slots: Slots) -> None:
        slots[result] = arithmetic.evaluate(operator, kind, *[slots[each] for each in operands])

    return calculate
