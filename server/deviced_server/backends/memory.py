"""An array's bytes, wherever they are: a NumPy array on the host, and otherwise a Buffer."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from deviced.common import shared_memory
from deviced.common.shared_memory import Bytes, bytes_of


class Mover(Protocol):
    """Copies to and from a device, beside its kernels, and returns when the copy has ended."""

    def write(self, handle: Any, offset: int, source: Bytes) -> None: ...

    def read(self, handle: Any, offset: int, into: Bytes) -> None: ...


@dataclass(frozen=True, slots=True)
class Buffer:
    """A block of an accelerator's memory. It has no shape or type."""

    handle: Any  # The driver's own object, which frees the block when it goes.
    nbytes: int
    mover: Mover
    claim: object = None  # Keeps the block from being used again.

    def __len__(self) -> int:
        return self.nbytes

    def reshape(self, shape: object) -> Self:
        return self


Data = NDArray[Any] | Buffer


def write(data: Data, offset: int, source: Bytes) -> None:
    if not isinstance(data, Buffer):
        shared_memory.copy(bytes_of(data)[offset : offset + len(source)], source)
    elif len(source):
        data.mover.write(data.handle, offset, source)


def read(data: Data, offset: int, into: Bytes) -> None:
    if not isinstance(data, Buffer):
        shared_memory.copy(into, bytes_of(data)[offset : offset + len(into)])
    elif len(into):
        data.mover.read(data.handle, offset, into)


def on_host(data: Data, nbytes: int) -> Bytes:
    """Returns the bytes themselves, or those of a copy."""
    if not isinstance(data, Buffer):
        return bytes_of(data)
    read(data, 0, copy := np.empty(nbytes, np.uint8))
    return copy
