"""Shared memory through which large arrays cross to an executor on this host with one copy.

An upload is copied into a region, which then is the array's memory. A download is copied into a
region, which then is the NumPy array's. Either way the region is used again once that array has
gone, because fresh pages cost more than the copy.
"""

import contextlib
import io
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from deviced.common.errors import Error
from deviced.common.shared_memory import HUGE_PAGE, Bytes, Mapping, lend, round_up
from deviced.session.lane import Lane
from deviced.session.queue import Queue
from deviced.v1 import lane_pb2, lease_pb2

# Below this size, copies cost less than the handling of a region.
MIN_REGION_BYTES = 256 << 10

# Making a region takes one round trip, which even the asyncio client waits out in place.
_CREATE_SECONDS = 0.25
_SIZES_PER_DOUBLING = 8
_MAX_IDLE = 16
_IDLE_SECONDS = 2.0
# Each of these keeps a descriptor open.
_MAX_HANDED_OVER = 64

_handed_over: set["Region"] = set()
_forks_under_way: list[None] = []


class Region:
    def __init__(self, handle: int, memfd: io.FileIO, queue: Queue, is_for_downloads: bool) -> None:
        self.handle = handle
        self.mapping = Mapping(memfd.fileno(), writable=True)
        self.mapping.use_huge_pages()
        self.bytes = self.mapping.as_bytes()
        self.kind = len(self.bytes), is_for_downloads
        self.idle_since = 0.0
        self.is_shared = True
        self.memfd = memfd
        weakref.finalize(self, queue.free, handle).atexit = False
        weakref.finalize(self, memfd.close)
        if not is_for_downloads:
            memfd.close()


class Regions:
    """One lease's regions on one executor. Any thread may use it, and so may a finalizer."""

    def __init__(
        self, lane: Lane, lease_id: str, queue: Queue, new_handle: Callable[[], int]
    ) -> None:
        self._lane = lane
        self._scope = lease_pb2.Scope(lease_id=lease_id, executor_id=queue.executor_id)
        self._queue = queue
        self._new_handle = new_handle
        self._idle: deque[Region] = deque(maxlen=_MAX_IDLE)
        self._adopted: dict[int, Region] = {}
        self._sweeping = threading.Lock()
        self._alive: weakref.WeakSet[Region] = weakref.WeakSet()
        queue.on_region_release = self._on_release

    def take(self, nbytes: int, *, for_download: bool) -> Region | None:
        """Returns None if the bytes had better go another way, or must."""
        if nbytes < MIN_REGION_BYTES:
            return None
        size = round_up(nbytes, _SIZES_PER_DOUBLING)
        if size > HUGE_PAGE:
            size += -size % HUGE_PAGE
        self._queue.poll()
        for region in reversed(self._idle.copy()):
            if region.kind == (size, for_download) and self._claim(region):
                return region
        return self._create(size, for_download)

    def give_back(self, region: Region) -> None:
        _handed_over.discard(region)
        if region.is_shared and self._queue.failure is None:
            region.idle_since = time.monotonic()
            self._idle.append(region)

    def await_release(self, region: Region) -> None:
        """Keeps the region until the executor says that the array in it has gone."""
        self._adopted[region.handle] = region

    def hand_over(self, region: Region) -> Bytes | None:
        """Returns the region's bytes for the user to keep, or None if they must be copied."""
        _handed_over.add(region)  # First, so that a fork either sees it or is seen.
        if _forks_under_way or len(_handed_over) > _MAX_HANDED_OVER:
            _handed_over.discard(region)
            return None
        return lend(region.bytes, self.give_back, region)

    def _on_release(self, handle: int) -> None:
        if region := self._adopted.pop(handle, None):
            self.give_back(region)

    def _claim(self, region: Region) -> bool:
        try:
            self._idle.remove(region)
        except (ValueError, IndexError):  # Another thread came first.
            return False
        return True

    def _create(self, size: int, for_download: bool) -> Region | None:
        handle = self._new_handle()
        wanted = lane_pb2.NewRegion(region=handle, size_bytes=size)
        request = lane_pb2.LaneRequest(scope=self._scope, region=wanted)
        with contextlib.suppress(Error, OSError):
            ((_, memfd),) = self._lane.memfds(request, _CREATE_SECONDS)
            region = Region(handle, memfd, self._queue, for_download)
            self._alive.add(region)
            if self._sweeping.acquire(blocking=False):
                with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                    threading.Thread(target=self._sweep, name="deviced", daemon=True).start()
            return region
        self._queue.free(handle)
        return None

    def _sweep(self) -> None:
        """Drops regions that have long been idle, and all of them once the executor has gone."""
        while True:
            time.sleep(_IDLE_SECONDS / 2)
            self._queue.poll()
            if self._queue.failure is not None:
                self._adopted.clear()
                self._idle.clear()
                return
            self._drop_idle(time.monotonic() - _IDLE_SECONDS)
            self._sweeping.release()
            if not self._alive or not self._sweeping.acquire(blocking=False):
                return

    def _drop_idle(self, since: float) -> None:
        for region in self._idle.copy():
            if region.idle_since <= since:
                self._claim(region)


def _unshare_downloads() -> None:
    """After a fork, neither process may see the other write to a download, or reuse it."""
    _forks_under_way.append(None)
    for region in _handed_over.copy():
        region.is_shared = False
        region.mapping.make_private(region.memfd.fileno())
        _handed_over.discard(region)


if os.name == "posix":
    os.register_at_fork(
        before=_unshare_downloads,
        after_in_parent=_forks_under_way.pop,
        after_in_child=_forks_under_way.clear,
    )
