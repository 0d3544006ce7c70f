"""A loaded ONNX model. Its functions block."""

import functools
import hashlib
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deviced.common.allocator import return_freed_memory
from deviced.common.errors import FailedPrecondition, InvalidArgument, Unimplemented
from deviced.common.model import NEEDS_BYTES
from deviced.common.signature import TensorInfo, by_name
from deviced.common.spec import UNKNOWN, Spec
from deviced.v1.device_pb2 import Device
from deviced.v1.primitive_pb2 import ModelDescriptor
from deviced_server.executor.account import Account
from deviced_server.executor.late import LateLaunch, LatePrimitive, Lock, Rest
from deviced_server.executor.memory import Allocation
from deviced_server.executor.process import objection_to_model

if TYPE_CHECKING:
    from deviced_server.backends.onnx import Provider, Session

_BYTES_PER_SESSION = 1 << 20


def load(
    descriptor: ModelDescriptor,
    file: Path,
    is_new: bool,
    device: Device,
    account: Account,
    lock: Lock,
) -> "Model":
    """`is_new` says that the server has just received the files, and checked their digests."""
    if not importlib.util.find_spec("onnxruntime"):
        raise Unimplemented("models need the extra `onnx` on the server", "NO_PROVIDER")
    if device.device_type == "OPENCL":
        raise Unimplemented(
            "ONNX Runtime has no provider for OpenCL; use cpu:0 or gpu:0", "NO_PROVIDER"
        )
    from deviced_server.backends import onnx

    provider: Provider = onnx.HostProvider()
    if device.device_type == "GPU":
        from deviced_server.backends.cuda.provider import CudaProvider

        provider = CudaProvider()
    loaded = _Loaded()
    nbytes = _BYTES_PER_SESSION + sum(each.size_bytes for each in descriptor.files)
    with lock:
        loaded.claim = account.claim(nbytes)
    if not is_new:
        _check_stored(descriptor, file)
    elif objection := objection_to_model(file, *(each.path for each in descriptor.files[1:])):
        raise InvalidArgument(objection, "BAD_MODEL")
    threads = device.description.core_count if device.device_type == "CPU" else 1
    try:
        loaded.session = onnx.Session(file, provider, threads)
    finally:
        return_freed_memory()  # Loading takes twice what stays.
    return Model(loaded, lock)


class _Loaded:
    """It ends with the last launch or primitive that refers to it, and gives its memory back."""

    claim: Allocation
    session: "Session"

    def __del__(self) -> None:
        vars(self).pop("session", None)
        return_freed_memory()

    @functools.cached_property
    def _inputs(self) -> dict[str, TensorInfo]:
        return by_name(self.session.inputs)

    def check(self, specs: Iterable[Spec]) -> None:
        for (name, info), spec in zip(self._inputs.items(), specs, strict=False):
            info.check(name, spec)

    def begin(self, launch: "_ModelLaunch") -> Rest:
        self.check(each.spec for each in launch.needs)  # Some may have been unknown until now.
        made = self.session.run(launch.options, [(each.spec, each.data) for each in launch.needs])
        outputs = list(zip(launch.results, made, strict=True))
        for result, (spec, _) in outputs:
            result.spec = spec

        def allocate(account: Account) -> None:
            for result, _ in outputs:
                result.allocate(account)

        def copy() -> None:
            """An output in ONNX Runtime's arena would keep all of that after eviction."""
            for result, (spec, value) in outputs:
                self.session.copy(result.data, value, spec.nbytes)

        return Rest(allocate, copy)


class _ModelLaunch(LateLaunch):
    __slots__ = ("options",)

    def __init__(self, loaded: _Loaded, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.options = loaded.session.new_run()

    def interrupt(self) -> None:
        self.options.terminate = True  # A model may loop for ever.


class Model(LatePrimitive):
    def __init__(self, loaded: _Loaded, lock: Lock) -> None:
        session = loaded.session
        super().__init__(
            "the model", [UNKNOWN] * len(session.inputs), len(session.outputs), loaded.begin, lock
        )
        self.model_inputs, self.model_outputs = session.inputs, session.outputs
        self.size_bytes += loaded.claim.nbytes
        self.new_launch = functools.partial(_ModelLaunch, loaded, lock)
        self._check = loaded.check

    def accepts(self, specs: list[Spec]) -> bool:
        self._check(specs)
        return super().accepts(specs)


def _check_stored(descriptor: ModelDescriptor, file: Path) -> None:
    for each in descriptor.files:
        try:
            with (file.parent / each.path if each.path else file).open("rb") as opened:
                is_whole = hashlib.file_digest(opened, "sha256").hexdigest() == each.sha256
        except OSError:
            is_whole = False
        if not is_whole:
            raise FailedPrecondition("the server's copy of the model was damaged", NEEDS_BYTES)
