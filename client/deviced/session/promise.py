"""An answer that is yet to come."""

from collections.abc import Callable

from deviced.v1.queue_pb2 import Answer


class Promise:
    """Threads and tasks can both wait for it, any number of them, and it needs no lock."""

    __slots__ = ("answer", "wakers")

    def __init__(self) -> None:
        self.answer: Answer | None = None
        # A waiter adds its waker first, and then looks at `answer` once more.
        self.wakers: list[Callable[[], object]] = []

    def fulfil(self, answer: Answer) -> None:
        if self.answer is None:
            self.answer = answer
            for wake in self.wakers:
                wake()
