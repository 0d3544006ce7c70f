"""Something built to run on one executor."""

from typing import TYPE_CHECKING, Any, Literal

from deviced.common.ops import Op
from deviced.objects.handle import Handle

if TYPE_CHECKING:
    from deviced.objects.executor import Executor


class Primitive(Handle):
    """It keeps working for as long as it is held, even once the cache has evicted it."""

    __slots__ = ("cache_status", "descriptor")

    def __init__(
        self,
        executor: "Executor[Any]",
        handle: int,
        descriptor: Op,
        cache_status: Literal["miss", "hit"],
    ) -> None:
        super().__init__(executor, handle)
        self.descriptor = descriptor
        self.cache_status = cache_status

    def __repr__(self) -> str:
        return f"<Primitive {self.descriptor} on {self._executor.device.local_name}>"
