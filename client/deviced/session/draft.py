"""A batch while it is being gathered."""

from collections import deque
from collections.abc import Sequence

from deviced.common import limits
from deviced.common.values import Scalar, pack_scalar
from deviced.v1.queue_pb2 import AttachRequest, Launch

FREE_WEIGHT = 10


class Draft:
    """Its weight is as in the server's backlog, and never less than its bytes on the wire."""

    __slots__ = ("_primitives", "batch", "commands", "request", "weight")

    def __init__(self, executor_id: int) -> None:
        self.request = AttachRequest()  # Made inside one, because protobuf would copy it there.
        self.batch = self.request.batches.add()
        self.batch.executor_id = executor_id
        self.commands = self.batch.commands
        self.weight = 0
        self._primitives: dict[bytes | int, int] = {}

    def add_run(
        self,
        stream: int,
        primitive: bytes | int,
        inputs: Sequence[int],
        scalars: Sequence[Scalar],
        outputs: Sequence[int],
        weight: int,
        launch: Launch | None,
    ) -> None:
        """`primitive` is an encoded descriptor, or the handle of a held primitive."""
        index = self._primitives.get(primitive)
        if index is None:
            index = self._primitives[primitive] = self._refer_to(primitive)
        self.weight += weight
        command = self.commands.add()
        run = command.run
        run.primitive = index
        run.inputs.extend(inputs)
        run.outputs.extend(outputs)
        for scalar in scalars:
            pack_scalar(scalar, run.scalars.add())
        if launch is not None:
            run.launch.CopyFrom(launch)
        command.stream = stream  # Last: a command that Ctrl-C cuts short names no stream to fail.

    def close(self, sequence: int, frees: deque[int]) -> None:
        """Every command that names a freed handle must be in this batch or before it."""
        self.batch.sequence = sequence
        self.weight += limits.COMMAND_WEIGHT
        if frees:
            freed = self.batch.frees
            count = min(len(frees), limits.MAX_BATCH_FREES - len(freed))
            freed.extend(map(deque.popleft, [frees] * count))
            self.weight += count * FREE_WEIGHT

    def _refer_to(self, key: bytes | int) -> int:
        references = self.batch.primitives
        if isinstance(key, int):
            references.add(held=key)
        else:
            references.add().primitive_descriptor.MergeFromString(key)
            self.weight += len(key)
        return len(references) - 1
