"""Runs a model on the card. ONNX Runtime takes a stream when it loads one, and not for each run."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import cupy
import onnxruntime
from cupy.cuda import runtime

from deviced.common.errors import Unimplemented
from deviced_server.backends.accelerator.platform import current_queue


class CudaProvider:
    name, memory_kind = "CUDAExecutionProvider", "cuda"

    def __init__(self) -> None:
        if self.name not in onnxruntime.get_available_providers():
            message = "a model on a GPU needs the extra `onnx-gpu`, in place of `onnx`"
            raise Unimplemented(message, "NO_PROVIDER")
        onnxruntime.preload_dlls()  # Finds CUDA's and cuDNN's wheels.
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._lock = threading.Lock()
        self.options = {
            "user_compute_stream": str(self._stream.ptr),
            "use_tf32": "0",  # Or float32 products would keep only ten bits.
            "arena_extend_strategy": "kSameAsRequested",
        }

    def address(self, data: Any) -> int:
        return int(data.handle.ptr)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        caller = cupy.cuda.get_current_stream()
        with self._lock:
            self._stream.wait_event(caller.record())
            try:
                yield
            finally:
                caller.wait_event(self._stream.record())

    def copy(self, target: Any, source: int, nbytes: int) -> None:
        queue = current_queue()
        runtime.memcpyAsync(
            target.handle.ptr, source, nbytes, runtime.memcpyDeviceToDevice, queue.handle
        )
        queue.finish()
