"""A planned graph as a device runs it: steps, and the memory that they name.

A run has a table of *slots*. It starts with the operands, then the results, then the workspace;
constants, Python numbers and the results that libraries allocate come after those.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from deviced.common.ops import Op, Operand
from deviced.common.spec import Spec


class Place(NamedTuple):
    slot: int
    offset: int = 0  # In bytes.


class View(NamedTuple):
    """An array as a library gets it."""

    place: Place
    spec: Spec
    strides: tuple[int, ...] | None = None  # In bytes, unless it is contiguous.


class Generated(NamedTuple):
    nest: int  # Which of the program's loop nests.
    arguments: tuple[Place, ...]
    threads: int


class Call(NamedTuple):
    op: Op
    operands: tuple[View | int, ...]  # An integer is the slot of a Python number.
    # A view to write into, or the slot for an array that the library makes.
    results: tuple[View | int, ...]


class Calculation(NamedTuple):
    """A Python operator on the numbers in some slots. With a Spec, one of `numbers.TYPINGS`."""

    operator: str
    type: Operand
    operands: tuple[int, ...]
    result: int


class Step(NamedTuple):
    work: Generated | Call
    frees: tuple[int, ...]  # The slots that no later step needs.


@dataclass(frozen=True)
class Program:
    operands: tuple[Operand, ...]
    results: tuple[Spec, ...]
    made_by_library: frozenset[int]  # The results that need no memory beforehand.
    repeats: dict[int, int]  # For a result that has an earlier one's memory, that one.
    constants: tuple[Any, ...]  # The slots after the workspace, with None for those filled later.
    prologue: tuple[Calculation, ...]
    steps: tuple[Step, ...]  # One for each of the plan's kernels.
    workspace: Spec
    scratch_bytes: int  # The most that libraries hold at once.
    predicted_seconds: float
