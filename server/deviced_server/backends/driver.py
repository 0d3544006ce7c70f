"""What an executor needs from an opened device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from deviced.common.ops import Op, Placement
from deviced.common.spec import Spec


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


class Driver(Protocol):
    """An opened device. Arguments arrive checked."""

    @property
    def concurrency(self) -> int:
        """How many kernels should run at once."""

    def allocate(self, nbytes: int) -> NDArray[np.uint8]: ...

    def compile(self, op: Op) -> Kernel: ...
