"""Finds the stream on which NumPy's operators and functions queue."""

import asyncio
import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deviced.objects.stream import Stream
    from deviced.objects.tenancy import Tenancy

_entered: "ContextVar[tuple[Stream[Any], ...]]" = ContextVar("deviced streams", default=())


def enter(stream: "Stream[Any]") -> None:
    _entered.set((stream, *(each for each in _entered.get() if each._handle)))


def leave(stream: "Stream[Any]") -> None:
    """It takes no token, as a generator's block may end in another context than it began."""
    _entered.set(tuple(each for each in _entered.get() if each is not stream))


def stream_on(tenancy: "Tenancy") -> "Stream[Any]":
    """Returns the innermost open block's stream on this executor, or the caller's default."""
    for stream in _entered.get():
        if stream._tenancy is tenancy and stream._handle:
            return stream
    # Each has its own, so that one's failure spares the others.
    caller = (
        threading.get_ident() if tenancy.session.transport.blocks else id(asyncio.current_task())
    )
    default = tenancy.default_streams.get(caller)
    if default is None or tenancy.queue.stream_errors.get(default._handle) is not None:
        from deviced.objects.stream import Stream  # It imports this module.

        default = tenancy.default_streams[caller] = Stream.create(
            tenancy, None, "default", "default"
        )
    return default
