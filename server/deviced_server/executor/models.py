"""A loaded ONNX model. Its functions block."""

import ctypes
import functools
import hashlib
import importlib.util
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from deviced.common import onnx_files
from deviced.common.errors import FailedPrecondition, InvalidArgument, Unimplemented
from deviced.common.model import NEEDS_BYTES
from deviced.common.signature import TensorInfo, by_name
from deviced.common.spec import UNKNOWN, Spec
from deviced.v1.device_pb2 import Device
from deviced.v1.primitive_pb2 import ModelDescriptor
from deviced_server.executor.late import LatePrimitive, WithPool
from deviced_server.executor.memory import Allocation, MemoryPool
from deviced_server.executor.process import crash_on_loading
from deviced_server.executor.work import Launch

if TYPE_CHECKING:
    from deviced_server.backends.onnx import Provider, Session

_BYTES_PER_SESSION = 1 << 20


def load(
    descriptor: ModelDescriptor, file: Path, is_new: bool, device: Device, with_pool: WithPool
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
    loaded = _Loaded(with_pool)
    nbytes = _BYTES_PER_SESSION + sum(each.size_bytes for each in descriptor.files)
    with_pool(lambda pool: setattr(loaded, "claim", pool.claim(nbytes)))
    if is_new:
        _check_new(descriptor, file)
    else:
        _check_stored(descriptor, file)
    threads = device.description.core_count if device.device_type == "CPU" else 1
    try:
        loaded.session = onnx.Session(file, provider, threads)
    finally:
        _return_freed_memory()  # Loading takes twice what stays.
    return Model(loaded)


class _Loaded:
    """It ends with the last launch or primitive that refers to it, and gives its memory back."""

    claim: Allocation
    session: "Session"

    def __init__(self, with_pool: WithPool) -> None:
        self._with_pool = with_pool

    def __del__(self) -> None:
        vars(self).pop("session", None)
        _return_freed_memory()

    @functools.cached_property
    def _inputs(self) -> dict[str, TensorInfo]:
        return by_name(self.session.inputs)

    def check(self, specs: Iterable[Spec]) -> None:
        for (name, info), spec in zip(self._inputs.items(), specs, strict=False):
            info.check(name, spec)

    def compute(self, launch: Launch) -> None:
        self.check(each.spec for each in launch.needs)  # Some may have been unknown until now.
        made = self.session.run([(each.spec, each.data) for each in launch.needs])

        def allocate(pool: MemoryPool) -> None:
            for result, (spec, _) in zip(launch.results, made, strict=True):
                result.spec = spec
                result.allocate(pool)

        # A copy, because an output in ONNX Runtime's arena would keep all of that after eviction.
        self._with_pool(allocate)
        for result, (spec, value) in zip(launch.results, made, strict=True):
            self.session.copy(result.data, value, spec.nbytes)


class Model(LatePrimitive):
    def __init__(self, loaded: _Loaded) -> None:
        session = loaded.session
        super().__init__(
            "the model", [UNKNOWN] * len(session.inputs), len(session.outputs), loaded.compute
        )
        self.model_inputs, self.model_outputs = session.inputs, session.outputs
        self.size_bytes += loaded.claim.nbytes
        self._check = loaded.check

    def accepts(self, specs: list[Spec]) -> bool:
        self._check(specs)
        return super().accepts(specs)


def _check_new(descriptor: ModelDescriptor, file: Path) -> None:
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        wanted = onnx_files.external_files(data)
    if missing := set(wanted) - {each.path for each in descriptor.files}:
        raise InvalidArgument(
            f"the model refers to {min(missing)!r}, and did not bring it", "BAD_MODEL"
        )
    if ending := crash_on_loading(file):
        raise InvalidArgument(f"the model does not load: ONNX Runtime {ending}", "BAD_MODEL")


def _check_stored(descriptor: ModelDescriptor, file: Path) -> None:
    for each in descriptor.files:
        try:
            with (file.parent / each.path if each.path else file).open("rb") as opened:
                is_whole = hashlib.file_digest(opened, "sha256").hexdigest() == each.sha256
        except OSError:
            is_whole = False
        if not is_whole:
            raise FailedPrecondition("the server's copy of the model was damaged", NEEDS_BYTES)


def _return_freed_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)
