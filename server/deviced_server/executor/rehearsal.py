"""Times each kernel of a graph on stand-in data."""

import contextlib
import time
from typing import Any

import numpy as np

from deviced.common.errors import Error
from deviced.common.ops import Operand, Placement
from deviced.common.ops.table import phantom
from deviced.common.shared_memory import bytes_of
from deviced.common.spec import Spec
from deviced_server.backends import memory
from deviced_server.backends.driver import Driver, Routine, Slots
from deviced_server.executor.graphs import LoadedGraph, run_steps
from deviced_server.executor.work import Array, Launch

_FEWEST_TURNS, _MOST_TURNS = 2, 5
_ENOUGH_SECONDS = 1.0
# Floats at which the common functions are defined. As integers they are 0, a valid index.
_PATTERN = np.random.default_rng(0).uniform(0.1, 0.9, 4099)
_PIECE = 1 << 18
_NUMBERS = {float: 0.5, complex: 0.5j, int: 1, bool: True}


def rehearsal(graph: LoadedGraph, driver: Driver, seconds: dict[int, float]) -> Launch:
    """Returns a launch that enters each step's best time, up to one that the stand-ins fail."""
    program = graph.program

    def take_a_turn(slots: Slots) -> None:
        run_steps(program.prologue, (), slots)
        for number, step in enumerate(graph.steps):
            began = time.perf_counter()
            run_steps((), [step], slots)
            driver.wait()
            took = time.perf_counter() - began
            seconds[number] = min(seconds.get(number, took), took)

    def rehearse(slots: Slots) -> None:
        slots[: len(program.operands)] = (_stand_in(each, driver) for each in program.operands)
        deadline = time.perf_counter() + _ENOUGH_SECONDS
        for turn in range(_MOST_TURNS):
            if turn < _FEWEST_TURNS or time.perf_counter() < deadline:
                with contextlib.suppress(Error, ValueError, OverflowError):
                    take_a_turn(slots)
        first = len(program.operands)
        for position in program.made_by_library:  # Its step may not have run.
            slots[first + position] = phantom(program.results[position])

    operand_bytes = sum(each.nbytes for each in program.operands if isinstance(each, Spec))
    routine = Routine(
        program.results, rehearse, Placement.OUT, graph.routine.scratch_bytes + operand_bytes
    )
    return graph.new_launch(
        routine, (), [None] * len(program.operands), [*map(Array, routine.outputs)]
    )


def _stand_in(operand: Operand, driver: Driver) -> Any:
    if not isinstance(operand, Spec):
        return _NUMBERS.get(operand)
    data, pattern = (
        driver.allocate(operand.nbytes),
        bytes_of(np.resize(_PATTERN, _PIECE).astype(operand.dtype)),
    )
    for offset in range(0, operand.nbytes, len(pattern)):
        memory.write(data, offset, pattern[: operand.nbytes - offset])
    return data
