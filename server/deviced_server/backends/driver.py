"""What an executor needs from an opened device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from deviced.common.ops import Op, Placement
from deviced.common.spec import Spec
from deviced_server.backends.memory import Data

if TYPE_CHECKING:
    from deviced_server.fusion.lowering import LoopNest
    from deviced_server.fusion.program import Program

Slots = list[Any]  # One run's arrays and numbers, as `fusion.program` lays them out.
Step = Callable[[Slots], None]


@dataclass(frozen=True)
class Routine:
    """Something that can run on the device. `compute` may block, and any thread may call it."""

    outputs: tuple[Spec, ...]
    compute: Callable[..., Any]
    placement: Placement
    scratch_bytes: int = 0
    # Running it takes less time than handing it to another thread would.
    is_tiny: bool = False
    name: str = "upload"  # For timelines. A primitive gives its routine its own.

    @functools.cached_property
    def bytes_needed(self) -> int:
        if self.placement is Placement.VIEW:
            return 0
        return self.scratch_bytes + sum(spec.nbytes for spec in self.outputs)

    def make(self, *arguments: Any) -> list[NDArray[Any]]:
        """Computes FRESH results. Each owns its data: a view would keep an operand's memory."""
        made = self.compute(*arguments)
        results = zip([made] if len(self.outputs) == 1 else made, self.outputs, strict=True)
        return [np.require(data, spec.dtype, ["C", "O"]) for data, spec in results]


class Queue(Protocol):
    """A stream's counterpart in an accelerator's driver. A command runs inside `with queue:`."""

    name: str

    @property
    def handle(self) -> int: ...

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...


class Driver(Protocol):
    """A device. Arguments arrive checked. A process that only compiles does not start it."""

    is_host: bool
    concurrency: int  # How many commands should run at once.

    def start(self, on_fault: Callable[[str], NoReturn]) -> None: ...

    def fingerprint(self) -> str:
        """Names the compiler, and whatever else generated code depends on."""

    def allocate(self, nbytes: int) -> Data: ...

    def resident(self, array: NDArray[Any]) -> Data:
        """Returns a constant in the device's memory."""

    def new_queue(self, priority: int) -> Queue | None: ...

    def wait(self) -> None:
        """Returns once the device has done what the running command has given it so far."""

    def compile(self, op: Op) -> Routine | None:
        """Returns None for an op that must be built as a graph."""

    def generate(self, program: "Program", nests: "Sequence[LoopNest]") -> Any:
        """Returns machine code, which can be pickled, for any process that opens this device."""

    def load(self, program: "Program", code: Any) -> tuple[list[Step], int]:
        """Returns the program's steps and the code's size. The code is freed with the steps."""
