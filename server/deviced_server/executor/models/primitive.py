"""A loaded ONNX model, and one launch of it. Its functions block."""

import functools
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from deviced.common.errors import Unimplemented
from deviced.common.shared_memory import bytes_of
from deviced.common.signature import by_name
from deviced.common.spec import UNKNOWN, Shape, Spec, dtype_from_proto
from deviced.v1.device_pb2 import Device
from deviced.v1.primitive_pb2 import ModelDescriptor
from deviced_server.backends import memory
from deviced_server.executor.account import Account
from deviced_server.executor.late import LateLaunch, LatePrimitive, Lock
from deviced_server.executor.link_pb2 import Build
from deviced_server.executor.memory import Allocation
from deviced_server.executor.models.channel import Channel
from deviced_server.executor.models.files import ModelFiles
from deviced_server.executor.models.process import Interruption, ModelProcess
from deviced_server.executor.models.runner import Runner
from deviced_server.executor.work import Array

_BYTES_PER_SESSION = 1 << 20


def load_model(
    descriptor: ModelDescriptor, call: Build, device: Device, runner: Runner, lock: Lock
) -> "Model":
    if not importlib.util.find_spec("onnxruntime"):
        raise Unimplemented("models need the extra `onnx` on the server", "NO_PROVIDER")
    if device.device_type not in ("CPU", "GPU"):
        raise Unimplemented(
            f"ONNX Runtime has no provider for {device.device_type}; use cpu:0 or gpu:0",
            "NO_PROVIDER",
        )
    with lock:
        claim = runner.account.claim(
            _BYTES_PER_SESSION + sum(each.size_bytes for each in descriptor.files)
        )
    files = ModelFiles(descriptor, [Path(os.fsdecode(x)) for x in call.model_places], call.is_new)
    runner.admit(files)
    return Model(_Loaded(files, runner, claim), lock)


class _Loaded:
    """It ends with the last launch or primitive that refers to it, and gives its memory back."""

    def __init__(self, files: ModelFiles, runner: Runner, claim: Allocation) -> None:
        self.claim = claim
        self.inputs, self.outputs = runner.attempt(
            lambda process: process.load(files), "the model does not load", "BAD_MODEL"
        )
        self._files, self._runner = files, runner
        self._by_name = by_name(self.inputs)
        self._output_types = [dtype_from_proto(each.dtype) for each in self.outputs]

    def check(self, specs: Iterable[Spec]) -> None:
        for (name, info), spec in zip(self._by_name.items(), specs, strict=False):
            info.check(name, spec)

    def run(self, launch: "_ModelLaunch") -> None:
        self.check(each.spec for each in launch.needs)  # Some may have been unknown until now.
        inputs = [(x.spec.shape, memory.on_host(x.data, x.spec.nbytes)) for x in launch.needs]

        def take_outputs(shapes: list[Shape], channel: Channel) -> None:
            specs = map(Spec, shapes, self._output_types)
            launch.reserve(specs, functools.partial(_allocate, launch.results))
            for result in launch.results:
                _receive(result, channel)

        def run_in(process: ModelProcess) -> None:
            launch.interruption.check()
            process.run(self._files, inputs, take_outputs, launch.interruption)

        self._runner.attempt(run_in, "the model failed", "MODEL_FAILED")


def _allocate(results: Iterable[Array], account: Account) -> None:
    for result in results:
        result.allocate(account)


def _receive(result: Array, channel: Channel) -> None:
    if isinstance(result.data, memory.Buffer):
        channel.fill(staged := np.empty(result.spec.nbytes, np.uint8))
        memory.write(result.data, 0, staged)
    else:
        channel.fill(bytes_of(result.data))


class _ModelLaunch(LateLaunch):
    __slots__ = ("interruption",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.interruption = Interruption()

    def interrupt(self) -> None:
        self.interruption.set()


class Model(LatePrimitive):
    def __init__(self, loaded: _Loaded, lock: Lock) -> None:
        operands = [UNKNOWN] * len(loaded.inputs)
        super().__init__("the model", operands, len(loaded.outputs), loaded.run, lock)
        self.model_inputs, self.model_outputs = loaded.inputs, loaded.outputs
        self.size_bytes += loaded.claim.nbytes
        self.new_launch = functools.partial(_ModelLaunch, lock)
        self._check = loaded.check

    def accepts(self, specs: list[Spec]) -> bool:
        self._check(specs)
        return super().accepts(specs)
