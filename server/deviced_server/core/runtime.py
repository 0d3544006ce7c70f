"""All of a server's state, and what follows when one part of it ends."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial

from deviced.common.errors import DeviceLost, Error, InvalidArgument, NotFound
from deviced.v1 import device_pb2, error_pb2, lease_pb2, queue_pb2
from deviced_server.core.device_manager import DeviceManager
from deviced_server.core.executor import Executor
from deviced_server.core.executor_cache import ExecutorCache
from deviced_server.core.leases import Leases
from deviced_server.core.primitive_cache import PrimitiveCache
from deviced_server.core.tenancy import Tenancy
from deviced_server.executor.link import Link
from deviced_server.executor.link_pb2 import Open, Reply, Stats

log = logging.getLogger("deviced")

_LOSSES_REMEMBERED = 256
# While draining, a client that has been silent this long is taken to be between jobs.
_QUIET_SECONDS = 0.5


class Runtime:
    def __init__(
        self, job: str, devices: DeviceManager, primitives: PrimitiveCache, options: Open
    ) -> None:
        """`options` are those of every executor."""
        self.devices = devices
        self.primitives = primitives
        self.executors: ExecutorCache[Executor] = ExecutorCache()
        self.leases = Leases()
        self._job = job
        self._options = options
        self._by_id: dict[int, Executor] = {}
        self._losses: dict[int, error_pb2.Error] = {}
        # A random start, so that an id kept from an earlier server names nothing here.
        first_id = 1 + secrets.randbelow(10**9)
        self._ids_given = range(first_id, first_id)

    async def get_or_create_executor(self, name: str) -> Executor:
        device = self.devices.lookup(name)
        return await self.executors.get_or_create(device.name, partial(self._open, device))

    def executor(self, executor_id: int) -> Executor:
        if executor_id in self._by_id:
            return self._by_id[executor_id]
        if executor_id in self._losses:
            raise Error.from_proto(self._losses[executor_id])
        if executor_id in self._ids_given:
            raise DeviceLost(f"executor {executor_id} has ended")
        if executor_id == 0:
            raise InvalidArgument("this call needs an executor_id", "NO_EXECUTOR")
        raise NotFound(f"this server has no executor {executor_id}", "UNKNOWN_EXECUTOR")

    @contextlib.asynccontextmanager
    async def tenancy(self, scope: lease_pb2.Scope) -> AsyncIterator[Tenancy]:
        """Waits for the scope's turn, and keeps its lease alive for the block."""
        lease = self.leases.get(scope.lease_id)
        async with lease.call():
            await lease.reach(scope.after)
            yield lease.tenancy(self.executor(scope.executor_id))

    async def executor_in(self, scope: lease_pb2.Scope) -> Executor:
        """Waits for the scope's turn, if it has a lease."""
        if scope.lease_id:
            lease = self.leases.get(scope.lease_id)
            lease.last_used = time.monotonic()
            if lease.sequence < scope.after:
                async with lease.call():
                    await lease.reach(scope.after)
        return self.executor(scope.executor_id)

    async def executor_stats(self, *, by_client: bool = False) -> list[Stats]:
        asked = (executor.stats(by_client=by_client) for executor in self.executors)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        return [each for each in answers if isinstance(each, Stats)]  # The others have just ended.

    async def drain(self) -> None:
        """Takes no new clients, and returns when those present have nothing under way."""
        self.leases.is_draining = True
        while await self._is_busy():
            await asyncio.sleep(_QUIET_SECONDS / 10)

    async def close(self) -> None:
        for lease in self.leases:
            lease.end("the server stopped")
        await asyncio.gather(*(e.link.close("stopped with its server") for e in self.executors))

    async def _is_busy(self) -> bool:
        has_work = any(stats.totals.queued_commands for stats in await self.executor_stats())
        quiet_since = time.monotonic() - _QUIET_SECONDS
        return has_work or any(
            lease.calls_in_flight or lease.backlog.reply_bytes or lease.last_used > quiet_since
            for lease in self.leases
        )

    async def _open(self, device: device_pb2.Device) -> Executor:
        opening = Open(device=device)
        opening.MergeFrom(self._options)
        link = await Link.open(opening)
        link.check_alive()
        self._ids_given = range(self._ids_given.start, self._ids_given.stop + 1)
        executor = Executor(self._ids_given[-1], device, link, self._job)
        self._by_id[executor.id] = executor
        link.on_news = partial(self._pass_on, executor)
        link.on_loss = partial(self._bury, executor)
        log.info("opened executor %d on %s, pid %d", executor.id, device.name, link.pid)
        return executor

    def _pass_on(self, executor: Executor, client: int, news: Reply) -> None:
        if lease := self.leases.by_client_id.get(client):
            if news.HasField("congested"):
                lease.backlog.set_congested(executor.id, news.congested)
                return
            for kind in ("stream_failure", "region_release"):
                if news.notice.HasField(kind):
                    getattr(news.notice, kind).executor_id = executor.id
            lease.notify(news.notice)

    def _bury(self, executor: Executor, loss: error_pb2.Error) -> None:
        log.log(logging.INFO if self.leases.is_draining else logging.WARNING, "%s", loss.message)
        del self._by_id[executor.id]
        self._losses[executor.id] = loss
        if len(self._losses) > _LOSSES_REMEMBERED:
            del self._losses[next(iter(self._losses))]
        self.executors.forget(executor.device.name)
        self.devices.reincarnate(executor.device)
        self.primitives.drop_executor(executor.id)
        executor.containers.lose(loss)
        notice = queue_pb2.Notice(
            executor_loss=queue_pb2.ExecutorLoss(executor_id=executor.id, error=loss)
        )
        for lease in self.leases:
            lease.forget_executor(executor)
            lease.notify(notice)
