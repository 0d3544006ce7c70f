"""Blocking work that its caller can walk away from."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def abandonable(work: Callable[[], T]) -> Future[T]:
    """Runs it on a daemon thread. A pool's would hold up the program's exit, even after Ctrl-C."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as failure:
            outcome.set_exception(failure)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[run], name="deviced", daemon=True).start()
    return outcome
