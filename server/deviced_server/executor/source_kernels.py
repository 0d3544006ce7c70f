"""A user's own kernel, built, and the check of each launch against it."""

from functools import partial
from typing import Any

from deviced.common import kernel as rules
from deviced.common.errors import Error, InvalidArgument
from deviced.common.limits import COMMAND_WEIGHT
from deviced.common.ops import Placement
from deviced.common.spec import UNKNOWN, Spec
from deviced.v1 import queue_pb2
from deviced.v1.device_pb2 import DeviceDescription
from deviced_server.backends.accelerator.platform import (
    CompiledKernel,
    Geometry,
    Platform,
    SharedBytes,
    current_queue,
)
from deviced_server.backends.driver import Routine
from deviced_server.executor.account import Account
from deviced_server.executor.handles import Handles
from deviced_server.executor.primitive import Primitive
from deviced_server.executor.sandbox import Sandbox
from deviced_server.executor.stream import Stream
from deviced_server.executor.work import Array, Launch

# An array that the kernel may write, and the one of which it starts as a copy, or else zeros.
Writable = tuple[Array, Array | None]


class SourceKernel(Primitive):
    def __init__(
        self,
        name: str,
        compiled: CompiledKernel,
        platform: Platform,
        device: DeviceDescription,
        sandbox: Sandbox,
    ) -> None:
        # Each launch has a routine of its own.
        super().__init__(name, (), Routine((), lambda: None, Placement.OUT))
        self.parameters = compiled.parameters
        self.size_bytes += len(compiled.binary)
        (self._function,) = platform.load(compiled.binary, [compiled.symbol])
        self._rules = list(map(rules.Parameter.from_proto, compiled.parameters))
        self._device, self._sandbox = device, sandbox

    def launch(self, run: queue_pb2.Run, handles: Handles, stream: Stream) -> Launch:
        wanted = run.launch
        if not run.HasField("launch") or run.inputs or run.scalars:
            raise InvalidArgument("a source kernel takes its arguments in `launch`", "BAD_LAUNCH")
        timeout = wanted.timeout_seconds or rules.DEFAULT_TIMEOUT_SECONDS
        rules.check_geometry(wanted.grid, wanted.block, wanted.shared_bytes, timeout, self._device)
        rules.taking_arguments(self._rules, len(wanted.arguments), wanted.shared_bytes)
        given = enumerate(wanted.arguments)
        arguments: list[Any] = []
        needs: list[Array] = []
        results: list[Array] = []
        writable: list[Writable] = []
        for parameter in self._rules:
            if parameter.kind == "shared":
                arguments.append(SharedBytes(wanted.shared_bytes))
                continue
            position, argument = next(given)
            if (kind := argument.WhichOneof("kind")) in (None, "value"):
                parameter.check_value(position, len(argument.value))
                arguments.append(argument.value)
                continue
            source = None if kind == "out" else handles.find(getattr(argument, str(kind)), Array)
            if source is not None and source.error is not None:  # It may have no true spec.
                raise Error.from_proto(source.error)
            spec = Spec.from_proto(argument.out) if source is None else source.spec
            if spec is UNKNOWN:
                raise rules.mismatch(position, "has no shape yet; wait for it with a sync")
            parameter.check_array(position, spec, is_result=kind != "array")
            arguments.append(
                array := source if source and parameter.kind == "read" else Array(spec)
            )
            needs += [source] if source else []
            results += [array] if kind != "array" else []
            writable += [(array, source)] if array is not source else []

        rank = max(len(wanted.grid), len(wanted.block))
        grid, block = ((*each, 1, 1)[:rank] for each in (wanted.grid, wanted.block))
        geometry = Geometry(grid, block, wanted.shared_bytes)
        compute = partial(self._compute, writable, geometry, timeout, stream, stream.handle)
        routine = Routine(
            tuple(array.spec for array, _ in writable), compute, Placement.OUT, name=self._name
        )
        return _KernelLaunch(
            writable, routine, needs, arguments, results, COMMAND_WEIGHT + wanted.ByteSize()
        )

    def _compute(
        self,
        writable: list[Writable],
        geometry: Geometry,
        timeout: float,
        stream: Stream,
        handle: int,
        arguments: list[Any],
    ) -> None:
        queue = current_queue()
        for array, source in writable:
            if array.spec.nbytes and source:
                queue.copy(array.buffer, source.buffer, array.spec.nbytes)
            elif array.spec.nbytes:
                queue.zero(array.buffer, array.spec.nbytes)
        with self._sandbox.running(self._name, timeout, printed := list[str]()):
            queue.launch(self._function, arguments, geometry)
            queue.finish()
        if printed[0]:
            output = queue_pb2.KernelOutput(stream=handle, text=printed[0])
            stream.owner.notify(queue_pb2.Notice(kernel_output=output))


class _KernelLaunch(Launch):
    __slots__ = ("_writable",)

    def __init__(self, writable: list[Writable], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._writable = writable

    def _take_memory(self, account: Account) -> None:
        for array, _ in self._writable:
            array.allocate(account)

    def drop_memory(self) -> None:
        for array, _ in self._writable:
            array.drop_memory()

    def _compute(self, arguments: list[Any]) -> None:
        self.routine.compute(arguments)
