"""Finds the stream on which NumPy's operators and functions queue."""

import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deviced.objects.executor import Executor
    from deviced.objects.stream import Stream

_entered: "ContextVar[tuple[Stream[Any], ...]]" = ContextVar("deviced streams", default=())


def enter(stream: "Stream[Any]") -> None:
    _entered.set((stream, *(each for each in _entered.get() if each._handle)))


def leave(stream: "Stream[Any]") -> None:
    """It takes no token, as a generator's block may end in another context than it began."""
    _entered.set(tuple(each for each in _entered.get() if each is not stream))


def stream_on(executor: "Executor[Any]") -> "Stream[Any]":
    """Returns the innermost open block's stream on this executor, or this thread's default."""
    for stream in _entered.get():
        if stream._executor is executor and stream._handle:
            return stream
    thread = threading.get_ident()
    default = executor._default_streams.get(thread)
    if default is None or executor._queue.stream_errors.get(default._handle) is not None:
        default = executor._default_streams[thread] = executor.create_stream("default")
    return default
