"""A compiled graph, loaded, and one launch of it."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from deviced.common.ops import Placement, arithmetic
from deviced.common.spec import Spec
from deviced_server.backends.driver import Driver, Routine, Slots
from deviced_server.executor.account import Account
from deviced_server.executor.compiler import Compiled
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.work import Array, Launch
from deviced_server.fusion.numbers import TYPINGS
from deviced_server.fusion.program import Calculation, Program

Steps = Sequence[tuple[Callable[[Slots], None], tuple[int, ...]]]  # With the slots that each frees.

_TINY_SECONDS = 40e-6
# The loader's own objects, and the pages to which it rounds code up.
_CODE_BYTES = 128 << 10
_BYTES_PER_STEP = 2048


class LoadedGraph(Primitive):
    def __init__(self, compiled: Compiled, driver: Driver, name: str = "the graph") -> None:
        constants = (
            driver.resident(x) if isinstance(x, np.ndarray) else x
            for x in compiled.program.constants
        )
        self.program = program = dataclasses.replace(compiled.program, constants=tuple(constants))
        functions, code_bytes = driver.load(program, compiled.code)
        self.steps: Steps = [
            (x, step.frees) for x, step in zip(functions, program.steps, strict=True)
        ]
        # It does not refer to this object, so that no cycle delays the freeing of the code.
        compute = partial(run_steps, program.prologue, self.steps)
        scratch_bytes = program.workspace.nbytes + program.scratch_bytes
        is_tiny = driver.is_host and program.predicted_seconds < _TINY_SECONDS
        routine = Routine(program.results, compute, Placement.OUT, scratch_bytes, is_tiny)
        super().__init__(name, program.operands, routine)
        self.new_launch = partial(GraphLaunch, program)
        self.size_bytes += _CODE_BYTES + code_bytes
        self.size_bytes += _BYTES_PER_STEP * (len(program.prologue) + len(program.steps))
        self.size_bytes += sum(getattr(each, "nbytes", 0) for each in program.constants)


class GraphLaunch(Launch):
    __slots__ = ("_program", "_workspace")

    def __init__(self, program: Program, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._program = program

    def _take_memory(self, account: Account) -> None:
        program = self._program
        if scratch_bytes := self.routine.scratch_bytes - program.workspace.nbytes:
            self._scratch = account.claim(scratch_bytes)
        if program.workspace.nbytes:
            self._workspace = Array(program.workspace)
            self._workspace.allocate(account)
        for position, result in enumerate(self.results):
            if position in program.repeats:
                result.allocation = self.results[program.repeats[position]].allocation
            elif position in program.made_by_library:
                result.allocation = account.claim(result.spec.nbytes)
            else:
                result.allocate(account)

    def drop_memory(self) -> None:
        super().drop_memory()
        with contextlib.suppress(AttributeError):
            del self._workspace

    def _compute(self, slots: Slots) -> None:
        program, first = self._program, len(slots)
        for result in self.results:
            slots.append(getattr(result, "data", None))
        slots.append(self._workspace.data if program.workspace.nbytes else None)
        slots += program.constants
        self.routine.compute(slots)
        for position in (*program.made_by_library, *program.repeats):
            result, source = self.results[position], program.repeats.get(position, position)
            result.data = slots[first + source].reshape(result.spec.shape)


def run_steps(prologue: Sequence[Calculation], steps: Steps, slots: Slots) -> None:
    for operator, kind, operands, result in prologue:
        if isinstance(kind, Spec):
            slots[result] = TYPINGS[operator](slots[operands[0]], kind.dtype)
        else:
            slots[result] = arithmetic.evaluate(operator, kind, *map(slots.__getitem__, operands))
    for function, frees in steps:
        function(slots)
        for slot in frees:
            slots[slot] = None
