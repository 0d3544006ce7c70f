"""Memory that clients on this host map: a lease's regions, and container arrays."""

import fcntl
import io
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deviced.common.errors import InvalidArgument, Unimplemented
from deviced.common.ops import Placement
from deviced.common.shared_memory import Bytes, Mapping, bytes_of
from deviced.common.spec import Spec
from deviced_server.backends import memory
from deviced_server.backends.driver import Routine
from deviced_server.backends.memory import Buffer
from deviced_server.executor.memory import MemoryPool
from deviced_server.executor.scheduler import Scheduler
from deviced_server.executor.work import Array, Event, Failure, Launch, Outcome, describe_failure

# A client that could shrink a memfd could make this process fault on it.
_FIXED_SIZE = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
_COPY_THREADS = 2


class Region:
    """Memory that one lease's client writes and reads."""

    def __init__(self, memfd: io.FileIO) -> None:
        fcntl.fcntl(memfd, fcntl.F_ADD_SEALS, _FIXED_SIZE)
        self._bytes = Mapping(memfd.fileno(), writable=True).as_bytes()
        self.nbytes = len(self._bytes)

    def span(self, spec: Spec) -> Bytes:
        if spec.nbytes > len(self._bytes):
            raise InvalidArgument(
                f"{spec} has {spec.nbytes:,} bytes, and the region only {len(self._bytes):,}",
                "WRONG_BYTE_COUNT",
            )
        return self._bytes[: spec.nbytes]


class Adoption(Launch):
    """An upload that takes the client's region for the array's memory, and copies nothing."""

    __slots__ = ()

    def __init__(self, memory: Bytes, spec: Spec) -> None:
        data = memory.view(spec.dtype).reshape(spec.shape)
        claim_only = Routine((spec,), lambda: None, Placement.FRESH, is_tiny=True)
        super().__init__(claim_only, (), (data,), (Array(spec),))

    def run(self, queue: object = None) -> None:
        (array,) = self.results
        array.data = self.arguments[0]
        array.allocation.client_can_write = True


class Copier:
    """Copies on threads of its own, so that a finished array never waits behind running ops.

    Its methods need the scheduler's lock.
    """

    def __init__(self, scheduler: Scheduler, pool: MemoryPool) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._threads = ThreadPoolExecutor(_COPY_THREADS, "copier")
        self._sealing: dict[Array, Outcome] = {}

    def read_into(self, region: Region, array: Array) -> Outcome:
        span = region.span(array.spec)
        return self._once_complete(array, lambda data: memory.read(data, 0, span), lambda _: None)

    def fetch(self, array: Array) -> Array:
        """Returns a copy, in this process, of a small array on an accelerator."""
        copy = Array(array.spec)
        copy.data = data = np.empty(array.spec.shape, array.spec.dtype)
        self._once_complete(
            array, lambda source: memory.read(source, 0, bytes_of(data)), lambda _: None, copy
        )
        return copy

    def seal(self, array: Array) -> Outcome:
        """Moves a complete array, for all who hold it, into a memfd that nobody can write."""
        if isinstance(array.data, Buffer):
            raise Unimplemented(
                "only the host's arrays have views; use get and download", "UNSUPPORTED"
            )
        if array.allocation.sealed is not None:
            return array

        def swap(sealed: tuple[io.FileIO, NDArray[Any]]) -> None:
            # Ops that are reading the old memory keep it, and its claim, until they end.
            array.allocation = self._pool.claim(array.allocation.payer, array.spec.nbytes, True)
            array.allocation.sealed, array.data = sealed

        if array not in self._sealing:
            done = self._sealing[array] = self._once_complete(array, _sealed_copy, swap)
            self._scheduler.when_done(done, partial(self._sealing.__delitem__, array))
        return self._sealing[array]

    def _once_complete(
        self,
        array: Array,
        copy: Callable[[Any], Any],
        then: Callable[[Any], None],
        outcome: Outcome | None = None,
    ) -> Outcome:
        """Calls `copy` on a thread, and `then` with its result under the lock."""
        done, pending = outcome or Event(), [array]

        def work() -> None:
            error: Failure | None = None
            try:
                result = copy(pending.pop().data)  # Popped, so that the array can go at once.
            except Exception as exception:
                error = describe_failure(exception)
            with self._scheduler:
                if error is None:
                    then(result)
                self._scheduler.finish(done, error)

        def start() -> None:
            if pending[0].error is None:
                self._threads.submit(work)
            else:
                self._scheduler.finish(done, pending[0].error)

        self._scheduler.when_done(array, start)
        return done


def new_memfd(size: int) -> io.FileIO:
    """Needs no /dev/shm, and leaves nothing behind when its last user dies."""
    memfd = io.FileIO(os.memfd_create("deviced", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC), "r+")
    memfd.truncate(max(size, 1))  # An empty file cannot be mapped.
    return memfd


def _sealed_copy(data: NDArray[Any]) -> tuple[io.FileIO, NDArray[Any]]:
    memfd = new_memfd(data.nbytes)
    writing = Mapping(memfd.fileno(), writable=True)
    writing.use_huge_pages()
    memory.read(data, 0, writing.as_bytes()[: data.nbytes])
    del writing  # The kernel grants this seal only while no writable mapping exists.
    fcntl.fcntl(memfd, fcntl.F_ADD_SEALS, _FIXED_SIZE | fcntl.F_SEAL_WRITE)
    reading = Mapping(memfd.fileno(), writable=False).as_bytes()
    return memfd, np.ndarray(data.shape, data.dtype, reading)
