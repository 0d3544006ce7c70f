"""One lease's handles on this executor."""

from typing import NamedTuple, TypeVar

from deviced.common import limits
from deviced.common.errors import Error, InvalidArgument, NotFound
from deviced.v1.fusion_pb2 import FusionAnalysis
from deviced_server.executor.memory import Allocation
from deviced_server.executor.sharing import Region
from deviced_server.executor.stream import Stream
from deviced_server.executor.work import Array, Event, Failure
from deviced_server.fusion.analysis_cache import AnalysisCache


class Analyses:
    """A lease's own fusion-analysis cache."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation
        self.cache: AnalysisCache[FusionAnalysis] | None = None  # Until its graph has been read.


class Refused(NamedTuple):
    """Stands for a stream that could not be made, so that work on it fails with the cause."""

    error: Failure


Named = Analyses | Array | Event | Refused | Region | Stream
T = TypeVar("T", bound=Named)


class Handles(dict[int, Named]):
    def find(self, handle: int, kind: type[T]) -> T:
        found = self.get(handle)
        if type(found) is not kind:
            raise self.miss(handle, kind.__name__.lower())
        return found

    def analyses(self, handle: int) -> AnalysisCache[FusionAnalysis]:
        if (cache := self.find(handle, Analyses).cache) is None:
            raise NotFound(f"analyses {handle} are still being made", "UNKNOWN_HANDLE")
        return cache

    def miss(self, handle: int, expected: str) -> Error:
        """Says why `handle` does not stand for what was expected."""
        if handle == 0:
            return InvalidArgument(f"no {expected} was named: a handle is never 0", "BAD_HANDLE")
        if isinstance(refused := self.get(handle), Refused):
            return Error.from_proto(refused.error)
        if handle in self:
            found = type(self[handle]).__name__.lower()
            return InvalidArgument(
                f"handle {handle} is no {expected}: it is this lease's {found}", "BAD_HANDLE"
            )
        return NotFound(
            f"this lease has no {expected} {handle} on this executor; "
            "it was never made, or has been freed or returned",
            "UNKNOWN_HANDLE",
        )

    def check_new(self, handle: int) -> None:
        limits.check_new_handle(handle, self)

    def add(self, handle: int, named: Named) -> None:
        limits.check_new_handle(handle, self)
        self[handle] = named
