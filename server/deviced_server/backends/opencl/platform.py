"""OpenCL's calls."""

import contextlib
import functools
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from deviced.common.errors import InvalidArgument, ResourceExhausted, Unavailable
from deviced.common.kernel import Kernel
from deviced.common.shared_memory import Bytes
from deviced.v1.device_pb2 import DeviceDescription
from deviced_server.backends.accelerator.platform import (
    Argument,
    CompiledKernel,
    Geometry,
    Platform,
    Queue,
    SharedBytes,
    compile_failure,
)
from deviced_server.backends.memory import Buffer
from deviced_server.backends.opencl.dialect import DIALECT
from deviced_server.backends.opencl.discovery import devices
from deviced_server.backends.opencl.parameters import parameters_of

_NO_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


class OpenClPlatform(Platform):
    dialect = DIALECT

    def __init__(self, description: DeviceDescription) -> None:
        warnings.simplefilter("ignore", cl.CompilerWarning)
        self._identity = description.identity
        self._copying = threading.local()

    @functools.cached_property
    def _context(self) -> cl.Context:
        if (device := dict(devices([])).get(self._identity)) is None:
            raise Unavailable(f"the OpenCL device {self._identity} is gone")
        return cl.Context([device])

    def start(self) -> None:
        self.new_queue(0).finish()

    def fingerprint(self) -> str:
        return str(cl.VERSION_TEXT)

    def allocate(self, nbytes: int) -> cl.Buffer:
        if nbytes > (most := self._context.devices[0].max_mem_alloc_size):
            message = f"an array on this device has up to {most:,} bytes, and this needs {nbytes:,}"
            raise ResourceExhausted(message, "OVER_LIMIT")
        with self.checked():
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)

    def write(self, handle: cl.Buffer, offset: int, source: Bytes) -> None:
        with self.checked():
            cl.enqueue_copy(self._copy_queue(), handle, source, dst_offset=offset).wait()

    def read(self, handle: cl.Buffer, offset: int, into: Bytes) -> None:
        with self.checked():
            cl.enqueue_copy(self._copy_queue(), into, handle, src_offset=offset)

    def new_queue(self, priority: int) -> Queue:
        """OpenCL's queues have no priority, so the scheduler's alone counts."""
        with self.checked():
            return _Queue(self, cl.CommandQueue(self._context))

    def compile(self, source: str) -> bytes:
        exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        can_round = self._context.devices[0].single_fp_config & exact
        options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(can_round)]
        return bytes(self._build("generated code", source, options).binaries[0])

    def compile_kernel(self, kernel: Kernel) -> CompiledKernel:
        if not kernel.name.isidentifier():
            raise InvalidArgument(
                f"OpenCL C has no templates or namespaces for {kernel.name}; use defines",
                "BAD_KERNEL",
            )
        with tempfile.TemporaryDirectory(prefix="deviced-") as directory:
            for path, text in kernel.headers.items():
                try:
                    Path(directory, path).parent.mkdir(parents=True, exist_ok=True)
                    Path(directory, path).write_text(f'#line 1 "{path}"\n{text}', "utf-8")
                except (FileExistsError, IsADirectoryError, NotADirectoryError):
                    raise InvalidArgument(
                        f"the header {path} clashes with a folder", "BAD_KERNEL"
                    ) from None
            options = ["-cl-kernel-arg-info", f"-I{directory}"]

            def build_with(more: str) -> Any:
                return self._build(kernel.name, kernel.preprocessed("kernel.cl") + more, options)

            program = build_with("")
            if kernel.name not in (names := program.kernel_names.split(";")):
                raise compile_failure(
                    kernel.name, f"the source's kernels are: {', '.join(names) or 'none'}"
                )
            parameters = parameters_of(cl.Kernel(program, kernel.name), build_with)
        return CompiledKernel(bytes(program.binaries[0]), kernel.name, parameters)

    def load(self, binary: bytes, symbols: Sequence[str]) -> list[Any]:
        with self.checked():
            program = cl.Program(self._context, self._context.devices, [binary]).build()
            return [_Function(program, each) for each in symbols]

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            if error.code in _NO_MEMORY:
                raise MemoryError(str(error)) from None
            if (
                isinstance(error, cl.LogicError)
                and error.code != cl.status_code.INVALID_COMMAND_QUEUE
            ):
                raise InvalidArgument(f"OpenCL refused: {error}", "BAD_LAUNCH") from None
            self.on_fault(str(error))

    def _build(self, name: str, source: str, options: list[str]) -> Any:
        program = cl.Program(self._context, source)
        try:
            return program.build(options)
        except cl.RuntimeError:
            log = program.get_build_info(self._context.devices[0], cl.program_build_info.LOG)
            raise compile_failure(name, log) from None

    def _copy_queue(self) -> cl.CommandQueue:
        if not hasattr(self._copying, "queue"):
            self._copying.queue = cl.CommandQueue(self._context)
        queue: cl.CommandQueue = self._copying.queue
        return queue


class _Function:
    def __init__(self, program: cl.Program, symbol: str) -> None:
        self.kernel = cl.Kernel(program, symbol)
        self.lock = threading.Lock()  # It holds its arguments from their setting to its launch.
        device, query = program.devices[0], cl.kernel_work_group_info.LOCAL_MEM_SIZE
        self._static_bytes = self.kernel.get_work_group_info(query, device)
        self._most_bytes = device.local_mem_size
        self.check_shared(0)

    def check_shared(self, dynamic_bytes: int) -> None:
        """PoCL would abort."""
        if (needed := self._static_bytes + dynamic_bytes) > self._most_bytes:
            message = f"this device has {self._most_bytes:,} bytes of shared memory"
            raise InvalidArgument(f"{message}, and the kernel needs {needed:,}", "BAD_LAUNCH")


class _Queue(Queue):
    def __init__(self, platform: OpenClPlatform, queue: cl.CommandQueue) -> None:
        self._checked, self._queue = platform.checked, queue
        self._last: cl.Event | None = None

    @property
    def handle(self) -> int:
        return int(self._queue.int_ptr)

    def launch(self, function: Any, arguments: Sequence[Argument], geometry: Geometry) -> None:
        kernel, (grid, block, shared_bytes) = function.kernel, geometry
        if shared_bytes:
            function.check_shared(sum(x.nbytes for x in arguments if isinstance(x, SharedBytes)))
        threads = tuple(blocks * size for blocks, size in zip(grid, block, strict=True))
        with self._checked(), function.lock:
            for position, each in enumerate(arguments):
                if isinstance(each, SharedBytes):
                    kernel.set_arg(position, cl.LocalMemory(each.nbytes))
                else:
                    kernel.set_arg(position, each.handle if isinstance(each, Buffer) else each)
            self._last = cl.enqueue_nd_range_kernel(self._queue, kernel, threads, block)

    def zero(self, target: Buffer, nbytes: int) -> None:
        pattern = np.zeros(min(nbytes & -nbytes, 128), np.uint8)  # A long one is much quicker.
        with self._checked():
            self._last = cl.enqueue_fill_buffer(self._queue, target.handle, pattern, 0, nbytes)

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        with self._checked():
            self._last = cl.enqueue_copy(
                self._queue, target.handle, source.handle, byte_count=nbytes
            )

    def finish(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            with self._checked():
                last.wait()
