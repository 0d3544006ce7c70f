"""Tasks that go on when whoever started them has left."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_running: "set[asyncio.Task[Any]]" = set()  # The loop keeps only weak references.


def start(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """It inherits no caller or deadline, and its failure is not logged if nobody reads it."""
    _running.add(task := asyncio.create_task(work, context=contextvars.Context()))
    task.add_done_callback(_running.discard)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
