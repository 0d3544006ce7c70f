"""Something built to run on one executor."""

from typing import TYPE_CHECKING, Any, Literal, Self

from deviced.common.descriptors import Descriptor
from deviced.common.kernel import Parameter
from deviced.common.signature import TensorInfo, by_name
from deviced.objects.array import Array
from deviced.objects.handle import Handle
from deviced.v1 import primitive_pb2

if TYPE_CHECKING:
    from deviced.objects.executor import Executor

CacheStatus = Literal["miss", "hit", "disk"]


class Primitive(Handle):
    """It keeps working for as long as it is held, even once the cache has evicted it."""

    __slots__ = ("_captured", "cache_status", "descriptor", "inputs", "outputs", "parameters")

    def __init__(self, executor: "Executor[Any]", handle: int, descriptor: Descriptor) -> None:
        super().__init__(executor, handle)
        self.descriptor = descriptor
        self.cache_status: CacheStatus = "hit"
        self._captured: tuple[Array, ...] = ()  # Its graph's, uploaded once.
        self.parameters: tuple[Parameter, ...] = ()  # A source kernel's.
        # A model's.
        self.inputs: dict[str, TensorInfo] = {}
        self.outputs: dict[str, TensorInfo] = {}

    def _learn(self, built: primitive_pb2.Primitive) -> Self:
        self.parameters = tuple(map(Parameter.from_proto, built.parameters))
        self.inputs, self.outputs = by_name(built.model_inputs), by_name(built.model_outputs)
        return self

    def __repr__(self) -> str:
        return f"<Primitive {self.descriptor.title} on {self._executor.device.local_name}>"
