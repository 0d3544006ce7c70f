"""What an executor needs from an opened device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from deviced.common.ops import Op, Placement
from deviced.common.spec import Spec

if TYPE_CHECKING:
    from deviced_server.fusion.lowering import LoopNest
    from deviced_server.fusion.program import Call, Generated

Slots = list[Any]  # One run's arrays and numbers, as `fusion.program` lays them out.


@dataclass(frozen=True)
class Kernel:
    """Something that can run on the device. `compute` may block, and any thread may call it."""

    outputs: tuple[Spec, ...]
    compute: Callable[..., Any]
    placement: Placement
    scratch_bytes: int = 0
    # Running it takes less time than handing it to another thread would.
    is_tiny: bool = False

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


class Code(Protocol):
    """A graph's loaded kernels. They are freed with the last function that it has returned."""

    def generated(self, step: "Generated") -> Callable[[Slots], None]: ...

    def call(self, step: "Call") -> Callable[[Slots], None]: ...


class Driver(Protocol):
    """An opened device. Arguments arrive checked."""

    @property
    def concurrency(self) -> int:
        """How many kernels should run at once."""

    def fingerprint(self) -> str:
        """Names the compiler, and whatever else generated code depends on."""

    def allocate(self, nbytes: int) -> NDArray[np.uint8]: ...

    def compile(self, op: Op) -> Kernel: ...

    def generate(self, nests: "Sequence[LoopNest]") -> bytes:
        """Returns machine code, which any process that opens this device can load."""

    def load(self, code: bytes, nests: int) -> Code: ...
