"""The op table, and what an entry says about its op."""

import enum
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deviced.common.spec import Spec

# An array's spec, or the Python type of a scalar whose value comes at run time.
Operand = Spec | type


# NumPy lets other threads run only during a call of more loops than this, however long each is.
_FEW_LOOPS = 500
_LONG_LOOP = 1 << 14


class Placement(enum.Enum):
    """Where `Plan.compute` leaves its results."""

    OUT = enum.auto()  # In its `out` argument.
    FRESH = enum.auto()  # It returns them, in memory of its own.
    VIEW = enum.auto()  # It returns a contiguous view of its first operand.


@dataclass(frozen=True)
class Plan:
    """What an op does to operands of given specs."""

    outputs: tuple[Spec, ...]
    # The op in NumPy, which defines the result on every device.
    compute: Callable[..., Any]
    placement: Placement
    # In one canonical spelling, so that equal ops share a cache entry.
    attributes: dict[str, Any] = field(default_factory=dict)
    # An estimate of what `compute` allocates besides its results.
    scratch_bytes: int = 0
    # Work that the operands' sizes do not show, in elements' worth.
    extra_work: int = 0


Planner = Callable[..., Plan]


@dataclass(frozen=True)
class Definition:
    # Takes operands by position and attributes by keyword. It may raise what NumPy raises.
    planner: Planner
    takes_scalars: bool = False
    # The last operands, where the array API standard passes them by keyword.
    keyword_operands: tuple[str, ...] = ()
    # Whether the standard passes the operands as one list.
    takes_list: bool = False
    # Whether it only moves or converts elements, and so can work on a storage type.
    does_no_arithmetic: bool = False
    # Whether NumPy's result may be a view, through which a change in place would show.
    is_view_in_numpy: bool = False
    # Whether NumPy gives an array, and not a scalar, even where the result has no axes.
    is_array_in_numpy: bool = False
    results: int = 1

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.planner)

    @functools.cached_property
    def operand_count(self) -> int:
        """A list of operands counts as one."""
        return sum(each.kind is each.POSITIONAL_ONLY for each in self.signature.parameters.values())

    @functools.cached_property
    def attribute_defaults(self) -> dict[str, Any]:
        """By name, for every attribute. A required one has `inspect.Parameter.empty`."""
        parameters = self.signature.parameters.values()
        return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


OPS: dict[str, Definition] = {}


def op(name: str, **traits: Any) -> Callable[[Planner], Planner]:
    """Enters the decorated planner in the table."""

    def define(planner: Planner) -> Planner:
        OPS[name] = Definition(planner, **traits)
        return planner

    return define


def sample(operand: Operand) -> Any:
    """Returns a one-element stand-in for an operand, on which NumPy shows its result type."""
    if isinstance(operand, Spec):
        return np.ones((1,) * operand.ndim, operand.dtype)
    return None if operand is type(None) else operand(1)


def phantom(spec: Spec) -> NDArray[Any]:
    """Returns an array of this spec that takes no memory, on which NumPy shows a view's shape."""
    return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)


def cast_bytes(operand: Spec, dtype: np.dtype[Any]) -> int:
    """Returns the size of the copy that NumPy makes to work on `operand` in `dtype`."""
    return 0 if operand.dtype == dtype else operand.size * dtype.itemsize


def would_stall(loops: int, length: int) -> bool:
    """Says whether one call of NumPy's would hold up every other client of the executor."""
    return loops <= _FEW_LOOPS and length >= _LONG_LOOP
