"""One time limit on every wait within a block."""

import contextlib
import math
import time
from collections.abc import Iterator
from contextvars import ContextVar

from deviced.common.errors import DeadlineExceeded, InvalidArgument

_FOREVER_SECONDS = 1e8  # gRPC and locks both overflow on a much longer timeout.
_TIMER_SLACK_SECONDS = 0.005  # uvloop counts whole milliseconds, so its timers can be early.

_deadline: ContextVar[float] = ContextVar("deviced deadline", default=math.inf)


@contextlib.contextmanager
def timeout(seconds: float | None) -> Iterator[None]:
    """Bounds the block's waits for a server, all together. One past it raises `DeadlineExceeded`.

    That includes those that take no argument, such as `np.asarray(array)` or the end of a `with`.
    """
    remaining = left(seconds)
    token = _deadline.set(math.inf if remaining is None else time.monotonic() + remaining)
    try:
        yield
    finally:
        _deadline.reset(token)


def left(seconds: float | None = None) -> float | None:
    """Returns how long a wait that asks for `seconds` may take."""
    if (deadline := _deadline.get()) is math.inf and seconds is None:
        return None
    if seconds is not None and math.isnan(seconds):
        raise InvalidArgument("a timeout is a number of seconds, and not NaN", "BAD_TIMEOUT")
    least = min(deadline - time.monotonic(), math.inf if seconds is None else seconds)
    return None if least > _FOREVER_SECONDS else max(least, 0)


def moment() -> float:
    """Returns the deadline on the monotonic clock, or infinity."""
    return _deadline.get()


def has_passed() -> bool:
    return _deadline.get() - time.monotonic() < _TIMER_SLACK_SECONDS


def passed(seconds: float | None) -> DeadlineExceeded:
    return DeadlineExceeded(f"still not done after {seconds or 0:.3g} s; the work goes on")
