"""What streams run, and what it produces."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deviced.common.errors import Error, InvalidArgument, ResourceExhausted
from deviced.common.limits import COMMAND_WEIGHT
from deviced.common.ops import Placement
from deviced.common.spec import Spec
from deviced.v1 import error_pb2
from deviced_server.backends.driver import Queue, Routine
from deviced_server.backends.memory import Buffer, Data
from deviced_server.executor.account import Account
from deviced_server.executor.memory import MIN_POOLED_BYTES, Allocation

# Errors are kept in this form: an exception's traceback would keep arrays alive.
Failure = error_pb2.Error

_OUT, _VIEW = Placement.OUT, Placement.VIEW


class Outcome:
    """Something that a stream finishes once, or fails to."""

    __slots__ = ("done", "error", "waiters")

    def __init__(self) -> None:
        self.done = False
        self.error: Failure | None = None
        self.waiters: tuple[()] | list[Callable[[], None]] = ()


class Event(Outcome):
    __slots__ = ("completed_ns",)

    completed_ns: int


class Array(Outcome):
    """Immutable once done. `data` is C-contiguous."""

    __slots__ = ("allocation", "data", "spec")

    allocation: Allocation
    data: Data

    def __init__(self, spec: Spec) -> None:
        self.done = False
        self.error = None
        self.waiters = ()
        self.spec = spec

    def allocate(self, account: Account) -> None:
        """Takes memory that holds old data, which its producer must cover."""
        shape, dtype, nbytes = self.spec
        if nbytes < MIN_POOLED_BYTES and account.is_host:
            self.allocation = account.claim(nbytes)
            self.data = np.empty(shape, dtype)
        else:
            self.allocation = account.take(nbytes)
            block = self.allocation.memory()
            self.data = block if isinstance(block, Buffer) else np.ndarray(shape, dtype, block)

    def drop_memory(self) -> None:
        for name in ("data", "allocation"):
            if hasattr(self, name):
                delattr(self, name)

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.data, Buffer)
        return self.data


class Marker:
    """A place in a stream: it waits for `needs`, and then completes `results`."""

    __slots__ = ("needs", "results")

    weight = COMMAND_WEIGHT

    def __init__(self, needs: Sequence[Outcome] = (), results: Sequence[Outcome] = ()) -> None:
        self.needs = needs
        self.results = results


class Launch:
    """One run of a routine. `arguments` are the arrays in `needs`, among plain values."""

    __slots__ = ("_scratch", "arguments", "keep", "needs", "results", "routine", "weight")

    keep: object  # Something that must last as long as the run.
    is_unfinished = False  # After a run: it needs memory, and then another.

    def __init__(
        self,
        routine: Routine,
        needs: Sequence[Array],
        arguments: Sequence[Any],
        results: Sequence[Array],
        weight: int = COMMAND_WEIGHT,
    ) -> None:
        self.routine = routine
        self.needs = needs
        self.arguments = arguments
        self.results = results
        self.weight = weight

    @property
    def bytes_needed(self) -> int:
        return self.routine.bytes_needed

    def take_memory(self, account: Account) -> None:
        """Takes all that the run needs, or raises and holds nothing."""
        try:
            self._take_memory(account)
        except (ResourceExhausted, MemoryError):
            self.drop_memory()
            raise

    def _take_memory(self, account: Account) -> None:
        routine = self.routine
        if routine.scratch_bytes:
            self._scratch = account.claim(routine.scratch_bytes)
        for result in self.results:
            if routine.placement is _OUT:
                result.allocate(account)
            elif routine.placement is _VIEW:
                result.allocation = self.needs[0].allocation
            else:
                result.allocation = account.claim(result.spec.nbytes)

    def drop_memory(self) -> None:
        if hasattr(self, "_scratch"):
            del self._scratch
        for result in self.results:
            result.drop_memory()

    def run(self, queue: Queue | None = None) -> Failure | None:
        """Computes the results. It needs no lock, as nothing else sees them until they are done."""
        try:
            if queue is None:
                self.compute()
            else:
                with queue:
                    self.compute()
        except (ValueError, OverflowError) as misfit:
            return InvalidArgument(f"an op refused its operands: {misfit}", "BAD_OP").to_proto()
        except Exception as exception:
            return describe_failure(exception)
        return None

    def interrupt(self) -> None:
        """Another thread says that the results are no longer wanted. Most runs cannot stop."""

    def compute(self) -> None:
        arguments = []
        for each in self.arguments:
            arguments.append(each.data if type(each) is Array else each)
        self._compute(arguments)

    def _compute(self, arguments: list[Any]) -> None:
        routine, results = self.routine, self.results
        if routine.placement is _OUT:
            out = results[0].data if len(results) == 1 else tuple([r.data for r in results])
            routine.compute(*arguments, out=out)
        elif routine.placement is _VIEW:
            results[0].data = routine.compute(*arguments)
        else:
            for result, data in zip(results, routine.make(*arguments), strict=True):
                result.data = data


Task = Launch | Marker


def describe_failure(exception: Exception) -> Failure:
    if isinstance(exception, Error):
        return exception.to_proto()
    if isinstance(exception, MemoryError | OSError):
        message = f"the machine or the device has run out of memory or descriptors: {exception}"
        return ResourceExhausted(message, "OUT_OF_MEMORY").to_proto()
    logging.error("unexpected failure", exc_info=exception)
    return Error(f"the executor failed: {exception!r}").to_proto()
