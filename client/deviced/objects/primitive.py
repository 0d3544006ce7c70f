"""Something built to run on one executor."""

from typing import TYPE_CHECKING, Any, Literal

from deviced.common.graph import Descriptor
from deviced.objects.array import Array
from deviced.objects.handle import Handle

if TYPE_CHECKING:
    from deviced.objects.executor import Executor

CacheStatus = Literal["miss", "hit", "disk"]


class Primitive(Handle):
    """It keeps working for as long as it is held, even once the cache has evicted it."""

    __slots__ = ("_captured", "cache_status", "descriptor")

    def __init__(self, executor: "Executor[Any]", handle: int, descriptor: Descriptor) -> None:
        super().__init__(executor, handle)
        self.descriptor = descriptor
        self.cache_status: CacheStatus = "hit"
        self._captured: tuple[Array, ...] = ()  # Its graph's, uploaded once.

    def __repr__(self) -> str:
        return f"<Primitive {self.descriptor.title} on {self._executor.device.local_name}>"
