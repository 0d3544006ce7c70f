"""ONNX Runtime's calls, for any device on which it has a provider."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.capi import onnxruntime_pybind11_state as native

from deviced.common import limits
from deviced.common.errors import InvalidArgument, Unavailable, Unimplemented
from deviced.common.shared_memory import Bytes
from deviced.common.spec import Shape, Spec, dtype_from_proto
from deviced.v1 import primitive_pb2 as pb
from deviced.v1.device_pb2 import Device

# Our types, under ONNX Runtime's names, with ONNX's numbers.
_TYPES = {
    "float": ("float32", 1),
    "double": ("float64", 11),
    "bool": ("bool", 9),
    "float16": ("float16", 10),
    "bfloat16": ("bfloat16", 16),
    "int8": ("int8", 3),
    "int16": ("int16", 5),
    "int32": ("int32", 6),
    "int64": ("int64", 7),
    "uint8": ("uint8", 2),
    "uint16": ("uint16", 4),
    "uint32": ("uint32", 12),
    "uint64": ("uint64", 13),
}
_ADVICE = {
    "map": "export it with options={'zipmap': False} in skl2onnx, or zipmap=False in onnxmltools",
    "string": "train it on integer labels (LabelEncoder), and tokenise text before it",
    "optional": "export it with that one always given, or left out",
    "seq": "export it to take and return tensors, as with torch.stack",
}
_REFUSALS: tuple[type[Exception], ...] = (
    *(x for x in vars(native).values() if isinstance(x, type) and issubclass(x, Exception)),
    RuntimeError,
    UnicodeDecodeError,
)
_ONLY_FATAL = 4
# Enough to bridge the gap between two ops. Longer takes cores from the runs of other streams.
_SPIN_MICROS = 25


class Session:
    """Its inputs and outputs are in the host's memory, whatever its device."""

    def __init__(self, file: Path, device: Device, threads: int, memory_limit: int) -> None:
        is_host = device.device_type == "CPU"
        provider = ("CPUExecutionProvider", {}) if is_host else _cuda_provider(memory_limit)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _ONLY_FATAL  # The caller gets the errors.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROS))
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with _explained("the model does not load", "BAD_MODEL", str(file)):
            self._session = onnxruntime.InferenceSession(
                file, options, [provider], enable_fallback=False
            )
        if provider[0] not in self._session.get_providers():
            raise Unavailable(
                f"ONNX Runtime could not start its {provider[0]}; the server's log says why",
                "NO_PROVIDER",
            )
        with _explained("the model's names are no text", "BAD_MODEL"):
            outputs = {each.name: each for each in self._session.get_outputs()}.values()
            self.inputs = [_described("input", each) for each in self._session.get_inputs()]
            self.outputs = [_described("output", each) for each in outputs]
        limits.check_count(
            "inputs or outputs", max(len(self.inputs), len(self.outputs)), limits.MAX_OPERANDS
        )
        self.input_types = [dtype_from_proto(each.dtype) for each in self.inputs]
        self._bound = [(each.name, _type_of(each)[1]) for each in self._session.get_inputs()]

    @contextlib.contextmanager
    def running(
        self, options: Any, inputs: Sequence[NDArray[Any]]
    ) -> Iterator[list[tuple[Shape, Bytes]]]:
        """Yields the outputs, which are in ONNX Runtime's memory until the block ends.

        It binds addresses, because ONNX Runtime's own conversions know no bfloat16.
        """
        binding = self._session.io_binding()
        with _explained("the model failed", "MODEL_FAILED"):
            for (name, kind), data in zip(self._bound, inputs, strict=True):
                binding.bind_input(name, "cpu", 0, kind, data.shape, data.ctypes.data)
            for info in self.outputs:
                binding.bind_output(info.name)
            self._session.run_with_iobinding(binding, options)
        yield [(tuple(each.shape()), _bytes_in(each)) for each in binding.get_outputs()]


def run_options() -> Any:
    """Any thread can stop a run by setting their `terminate`."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = _ONLY_FATAL
    return options


def _cuda_provider(memory_limit: int) -> tuple[str, dict[str, str]]:
    if (name := "CUDAExecutionProvider") not in onnxruntime.get_available_providers():
        message = "a model on a GPU needs the extra `onnx-gpu`, in place of `onnx`"
        raise Unimplemented(message, "NO_PROVIDER")
    onnxruntime.preload_dlls()  # Finds CUDA's and cuDNN's wheels.
    return name, {
        "use_tf32": "0",  # Or float32 products would keep only ten bits.
        "arena_extend_strategy": "kSameAsRequested",
        "gpu_mem_limit": str(memory_limit),
    }


def _bytes_in(value: Any) -> Bytes:
    if not (nbytes := value.tensor_size_in_bytes()):
        return np.empty(0, np.uint8)
    return np.frombuffer((ctypes.c_ubyte * nbytes).from_address(value.data_ptr()), np.uint8)


@contextlib.contextmanager
def _explained(what: str, reason: str, path: str = "\0") -> Iterator[None]:
    try:
        yield
    except _REFUSALS as cause:
        if "Failed to allocate" in (text := str(cause)) or "bad_alloc" in text:
            raise MemoryError(text) from None
        raise InvalidArgument(f"{what}: {text.replace(path, 'its file')}", reason) from None


def _type_of(tensor: Any) -> tuple[str, int]:
    return _TYPES[tensor.type.removeprefix("tensor(").removesuffix(")")]


def _described(role: str, tensor: Any) -> pb.TensorInfo:
    try:
        dtype, _ = _type_of(tensor)
    except KeyError:
        advice = next(
            (text for word, text in _ADVICE.items() if word in tensor.type),
            "cast it to a type that devices hold",
        )
        message = (
            f"the model's {role} {tensor.name!r} is a {tensor.type}, which is no array; {advice}"
        )
        raise InvalidArgument(message, "BAD_MODEL") from None
    shape = (
        pb.Dimension(size=x)
        if isinstance(x, int) and x >= 0
        else pb.Dimension(name=x if isinstance(x, str) else "")
        for x in tensor.shape
    )
    return pb.TensorInfo(name=tensor.name, dtype=Spec((), dtype).to_proto().dtype, shape=shape)
