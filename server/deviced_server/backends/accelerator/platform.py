"""The driver calls that a kind of accelerator must supply.

A call that runs out of memory raises MemoryError, and one that the driver refuses InvalidArgument.
One that leaves the device unusable calls `on_fault`, which ends the process.
"""

import abc
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from deviced.common.errors import InvalidArgument, Unimplemented
from deviced.common.kernel import Kernel
from deviced.common.ops import Op
from deviced.common.shared_memory import Bytes, bytes_of
from deviced.v1.primitive_pb2 import KernelParameter
from deviced_server.backends.driver import Slots
from deviced_server.backends.memory import Buffer
from deviced_server.fusion.program import Call

OnFault = Callable[[str], NoReturn]

_LOG_CHARACTERS = 1000  # An error's message is bounded, and a log's first lines matter most.
_running = threading.local()


class SharedBytes(NamedTuple):
    """The argument for a parameter that points to a block's shared memory."""

    nbytes: int


Argument = Buffer | np.generic | bytes | SharedBytes


class Geometry(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]  # Of the same length.
    shared_bytes: int = 0


class CompiledKernel(NamedTuple):
    binary: bytes
    symbol: str
    parameters: list[KernelParameter]


class Queue(abc.ABC):
    """A stream's counterpart in the driver.

    A command runs inside `with queue:`, which ends when the device has reached an event behind the
    command's work. Until then, the command holds its buffers.
    """

    name = ""

    @property
    @abc.abstractmethod
    def handle(self) -> int: ...

    @abc.abstractmethod
    def launch(self, function: Any, arguments: Sequence[Argument], geometry: Geometry) -> None: ...

    @abc.abstractmethod
    def zero(self, target: Buffer, nbytes: int) -> None: ...

    @abc.abstractmethod
    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None: ...

    @abc.abstractmethod
    def finish(self) -> None:
        """Records an event, and waits for it."""

    def __enter__(self) -> None:
        _running.queue = self

    def __exit__(self, *_: object) -> None:
        del _running.queue
        self.finish()


def current_queue() -> Queue:
    queue: Queue = _running.queue
    return queue


class Platform(abc.ABC):
    """Making one touches no device, so a process that only compiles stays off it if it can."""

    dialect: str
    on_fault: OnFault

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def fingerprint(self) -> str: ...

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Any: ...

    @abc.abstractmethod
    def write(self, handle: Any, offset: int, source: Bytes) -> None: ...

    @abc.abstractmethod
    def read(self, handle: Any, offset: int, into: Bytes) -> None: ...

    @abc.abstractmethod
    def new_queue(self, priority: int) -> Queue: ...

    @abc.abstractmethod
    def compile(self, source: str) -> bytes:
        """Compiles generated kernels, with arithmetic rounded as written."""

    @abc.abstractmethod
    def compile_kernel(self, kernel: Kernel) -> CompiledKernel: ...

    @abc.abstractmethod
    def load(self, binary: bytes, symbols: Sequence[str]) -> list[Any]: ...

    def prefers_library(self, call: Call) -> bool:
        """Says whether to use `library` even where there is a kernel of ours."""
        return False

    def library(self, call: Call) -> Callable[[Slots], None]:
        """Runs an op for which there is no kernel of ours."""
        raise no_kernel_for(call.op)

    def buffer(self, nbytes: int) -> Buffer:
        return Buffer(self.allocate(max(nbytes, 1)), nbytes, self)

    def buffer_of(self, array: np.ndarray[Any, Any]) -> Buffer:
        buffer = self.buffer(array.nbytes)
        if array.nbytes:
            self.write(buffer.handle, 0, bytes_of(array))
        return buffer


def no_kernel_for(op: Op) -> Unimplemented:
    message = f"this kind of device has no kernel for {op}; run it on the host"
    return Unimplemented(message, "UNSUPPORTED")


def compile_failure(name: str, log: str) -> InvalidArgument:
    message = f"{name} does not compile:\n{log.strip()[:_LOG_CHARACTERS]}"
    return InvalidArgument(message, "COMPILE_FAILED")
