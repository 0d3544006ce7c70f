"""Why things ended, for callers who ask soon after."""

from typing import TypeVar

from deviced.v1 import error_pb2

K = TypeVar("K")


class RecentEndings(dict[K, error_pb2.Error]):
    def __init__(self, most: int) -> None:
        self._most = most

    def add(self, key: K, ending: error_pb2.Error) -> None:
        self[key] = ending
        if len(self) > self._most:
            del self[next(iter(self))]
