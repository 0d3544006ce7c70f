"""Turns a client's bytes into arrays."""

import functools

import numpy as np

from deviced.common.errors import Error, InvalidArgument
from deviced.common.limits import COMMAND_WEIGHT
from deviced.common.ops import Placement
from deviced.common.shared_memory import Bytes
from deviced.common.spec import Spec
from deviced.v1 import array_pb2
from deviced_server.backends import memory
from deviced_server.backends.driver import Routine
from deviced_server.executor.memory import MIN_POOLED_BYTES
from deviced_server.executor.work import Array, Event, Failure, Launch, describe_failure


def inline_upload(spec: array_pb2.ArraySpec, data: bytes, is_host: bool) -> Launch:
    routine = _copier(spec.SerializeToString(), is_host)
    (result,) = routine.outputs
    result.check_byte_count(len(data))
    source = np.frombuffer(data, np.uint8)
    return Launch(routine, (), (source,), (Array(result),), COMMAND_WEIGHT + len(data))


def copying_upload(source: Bytes, spec: Spec) -> Launch:
    return Launch(Routine((spec,), _copy, Placement.OUT), (), (source,), (Array(spec),))


@functools.lru_cache(1024)
def _copier(encoded_spec: bytes, is_host: bool) -> Routine:
    spec = Spec.from_proto(array_pb2.ArraySpec.FromString(encoded_spec))
    is_tiny = is_host and spec.nbytes <= 2 * MIN_POOLED_BYTES
    return Routine((spec,), _copy, Placement.OUT, is_tiny=is_tiny)


def _copy(source: Bytes, out: memory.Data) -> None:
    memory.write(out, 0, source)


class ChunkedUpload:
    """An array whose bytes come apart from its command.

    `reservation` takes the memory once bytes are on their way: before its `turn` in the stream if
    it can, so that they overlap with compute. `delivery` is the stream's step, which awaits them.
    """

    def __init__(self, spec: Spec, turn: Event) -> None:
        self.turn = turn
        self.staged = Array(spec)
        self.arrived = Array(spec)
        blank = Routine((spec,), lambda out: None, Placement.OUT, is_tiny=True)
        self.reservation = Launch(blank, (), (), (self.staged,))
        self._received = 0
        self._failure: Failure | None = None

    def delivery(self) -> Launch:
        spec = self.arrived.spec
        alias = Routine((spec,), lambda array: array, Placement.VIEW, is_tiny=True)
        return Launch(alias, (self.arrived,), (self.arrived,), (Array(spec),))

    def append(self, data: memoryview) -> None:
        """Bytes past the end go nowhere, and fail in `close`."""
        start, self._received = self._received, self._received + len(data)
        if self._received <= self.staged.spec.nbytes:
            try:
                memory.write(self.staged.data, start, np.frombuffer(data, np.uint8))
            except MemoryError as shortage:  # OpenCL may allocate only now.
                self._failure = describe_failure(shortage)

    def close(self) -> Failure | None:
        """Hands the bytes to `arrived`, only if they have covered the block's old contents."""
        if failure := self.staged.error or self._failure:
            return failure
        try:
            self.staged.spec.check_byte_count(self._received)
            if not self.staged.done:
                raise InvalidArgument("the upload ended before its turn", "WRONG_BYTE_COUNT")
        except Error as error:
            return error.to_proto()
        self.arrived.data, self.arrived.allocation = self.staged.data, self.staged.allocation
        return None
