"""CUDA's calls."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver as bindings
from cupy.cuda import driver, nvtx, runtime

from deviced.common.errors import InvalidArgument
from deviced.common.kernel import Kernel
from deviced.common.shared_memory import Bytes
from deviced.v1.device_pb2 import DeviceDescription
from deviced_server.backends.accelerator.platform import (
    Argument,
    CompiledKernel,
    Geometry,
    Platform,
    Queue,
)
from deviced_server.backends.cuda import libraries, nvrtc
from deviced_server.backends.cuda.dialect import DIALECT
from deviced_server.backends.cuda.staging import Staging
from deviced_server.backends.driver import Slots
from deviced_server.backends.memory import Buffer
from deviced_server.fusion.program import Call

# The runtime and the driver number these alike. Any other failure may have spoilt the context.
_OUT_OF_MEMORY = 2
_REFUSALS = {1: "invalid value", 9: "invalid configuration", 701: "too many resources"}


class CudaPlatform(Platform):
    """The process sees one card, which is device 0 on every thread."""

    dialect = DIALECT

    def __init__(self, description: DeviceDescription) -> None:
        self._architecture = description.architecture
        self._copying = threading.local()
        self._scratch = libraries.Scratch()

    def start(self) -> None:
        runtime.free(0)  # Makes the context.
        _, self._lowest_priority, self._highest_priority = bindings.cuCtxGetStreamPriorityRange()

    def fingerprint(self) -> str:
        return nvrtc.version()

    def allocate(self, nbytes: int) -> Any:
        with self.checked():
            try:
                return cupy.cuda.Memory(nbytes)
            except runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                self._scratch.trim()
                return cupy.cuda.Memory(nbytes)

    def write(self, handle: Any, offset: int, source: Bytes) -> None:
        with self.checked():
            self._staging().write(handle.ptr + offset, source)

    def read(self, handle: Any, offset: int, into: Bytes) -> None:
        with self.checked():
            self._staging().read(handle.ptr + offset, into)

    def new_queue(self, priority: int) -> Queue:
        priority = min(max(priority, self._highest_priority), self._lowest_priority)
        with self.checked():
            return _Stream(self, cupy.cuda.Stream(non_blocking=True, priority=priority))

    def compile(self, source: str) -> bytes:
        return nvrtc.compile_generated(source, self._architecture).cubin

    def compile_kernel(self, kernel: Kernel) -> CompiledKernel:
        return nvrtc.compile_kernel(kernel, self._architecture)

    def load(self, binary: bytes, symbols: Sequence[str]) -> list[Any]:
        with self.checked():
            module = cupy.cuda.Module()  # Each of its functions keeps it loaded.
            module.load(binary)
            return list(map(module.get_function, symbols))

    def prefers_library(self, call: Call) -> bool:
        return libraries.is_quicker(call.op)

    def library(self, call: Call) -> Callable[[Slots], None]:
        compute = libraries.function_for(call)

        def run(slots: Slots) -> None:
            with self.checked():
                compute(slots)

        return run

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError(str(error)) from None
            if error.status in _REFUSALS:
                raise InvalidArgument(f"CUDA refused: {error}", "BAD_LAUNCH") from None
            self.on_fault(str(error))
        except RuntimeError as error:
            if "ALLOC_FAILED" in str(error):  # From cuBLAS or cuFFT.
                raise MemoryError(str(error)) from None
            raise

    def _staging(self) -> Staging:
        if not hasattr(self._copying, "staging"):
            self._copying.staging = Staging()
        staging: Staging = self._copying.staging
        return staging


class _Stream(Queue):
    def __init__(self, platform: CudaPlatform, stream: Any) -> None:
        self._checked, self._scratch, self._stream = platform.checked, platform._scratch, stream
        self._event = cupy.cuda.Event(disable_timing=True)
        self._during_command = contextlib.ExitStack()

    @property
    def handle(self) -> int:
        return int(self._stream.ptr)

    def __enter__(self) -> None:
        super().__enter__()
        self._during_command.enter_context(self._stream)  # For CuPy's libraries.
        self._during_command.enter_context(self._scratch.in_use())
        if self.name and nvtx.available:
            nvtx.RangePush(self.name)
            self._during_command.callback(nvtx.RangePop)

    def __exit__(self, *exception: object) -> None:
        with self._during_command:
            super().__exit__(*exception)

    def launch(self, function: Any, arguments: Sequence[Argument], geometry: Geometry) -> None:
        grid, block, shared_bytes = geometry
        with self._checked():
            if shared_bytes:  # Past 48 KiB, with its static memory, a kernel must ask.
                most = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.funcSetAttribute(function.ptr, most, shared_bytes)
            function(grid, block, tuple(map(_by_value, arguments)), shared_bytes, self._stream)

    def zero(self, target: Buffer, nbytes: int) -> None:
        with self._checked():
            runtime.memsetAsync(target.handle.ptr, 0, nbytes, self._stream.ptr)

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        with self._checked():
            kind = runtime.memcpyDeviceToDevice
            runtime.memcpyAsync(
                target.handle.ptr, source.handle.ptr, nbytes, kind, self._stream.ptr
            )

    def finish(self) -> None:
        with self._checked():
            self._event.record(self._stream)
            self._event.synchronize()


def _by_value(argument: Argument) -> Any:
    """CuPy passes a NumPy scalar, or an array of one element, as its bytes."""
    if isinstance(argument, Buffer):
        return np.uint64(argument.handle.ptr)
    if isinstance(argument, bytes):
        return np.frombuffer(bytearray(argument), f"V{len(argument)}")
    return argument
