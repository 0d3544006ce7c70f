"""ONNX Runtime's calls, for any device on which it has a provider."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from deviced.common import limits
from deviced.common.errors import InvalidArgument, Unavailable
from deviced.common.spec import Spec
from deviced.v1 import primitive_pb2 as pb
from deviced_server.backends.memory import Data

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


class Provider(Protocol):
    """Where one model runs."""

    name: str
    options: dict[str, str]
    memory_kind: str

    def address(self, data: Data) -> int: ...

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Orders a run after the caller's earlier work, and the caller's later work after it."""

    def copy(self, target: Data, source: int, nbytes: int) -> None:
        """Returns once the source may be freed."""


class HostProvider:
    name, memory_kind = "CPUExecutionProvider", "cpu"
    running = contextlib.nullcontext

    def __init__(self) -> None:
        self.options: dict[str, str] = {}

    def address(self, data: Any) -> int:
        return int(data.ctypes.data)

    def copy(self, target: Data, source: int, nbytes: int) -> None:
        ctypes.memmove(self.address(target), source, nbytes)


class Session:
    def __init__(self, file: Path, provider: Provider, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _ONLY_FATAL  # The caller gets the errors.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROS))
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with _explained("the model does not load", "BAD_MODEL", str(file)):
            self._session = onnxruntime.InferenceSession(
                file, options, [(provider.name, provider.options)], enable_fallback=False
            )
        if provider.name not in self._session.get_providers():
            raise Unavailable(
                f"ONNX Runtime could not start its {provider.name}; the server's log says why",
                "NO_PROVIDER",
            )
        self._provider = provider
        with _explained("the model's names are no text", "BAD_MODEL"):
            outputs = {each.name: each for each in self._session.get_outputs()}.values()
            self.inputs = [_described("input", each) for each in self._session.get_inputs()]
            self.outputs = [_described("output", each) for each in outputs]
        limits.check_count(
            "inputs or outputs", max(len(self.inputs), len(self.outputs)), limits.MAX_OPERANDS
        )
        self._input_types = [_type_of(each)[1] for each in self._session.get_inputs()]
        self._output_types = [_type_of(each)[0] for each in outputs]

    def new_run(self) -> Any:
        """Any thread can stop the run by setting the result's `terminate`."""
        options = onnxruntime.RunOptions()
        options.log_severity_level = _ONLY_FATAL
        return options

    def run(self, options: Any, inputs: Sequence[tuple[Spec, Data]]) -> list[tuple[Spec, Any]]:
        """Reads the inputs in place. The outputs are in ONNX Runtime's memory, for `copy`."""
        provider, binding = self._provider, self._session.io_binding()
        with _explained("the model failed", "MODEL_FAILED"), provider.running():
            for info, kind, (spec, data) in zip(
                self.inputs, self._input_types, inputs, strict=True
            ):
                binding.bind_input(
                    info.name, provider.memory_kind, 0, kind, spec.shape, provider.address(data)
                )
            for info in self.outputs:
                binding.bind_output(info.name, provider.memory_kind)
            self._session.run_with_iobinding(binding, options)
        values = zip(binding.get_outputs(), self._output_types, strict=True)
        return [(Spec(value.shape(), dtype), value) for value, dtype in values]

    def copy(self, target: Data, value: Any, nbytes: int) -> None:
        if nbytes:
            self._provider.copy(target, value.data_ptr(), nbytes)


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
