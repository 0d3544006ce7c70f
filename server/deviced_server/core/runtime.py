"""All of a server's state, and what follows when one part of it ends."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from deviced.common.device_name import BACKENDS
from deviced.common.errors import DeviceLost, Error, InvalidArgument, NotFound
from deviced.v1 import device_pb2, error_pb2, lease_pb2, queue_pb2
from deviced_server.core.device_manager import DeviceManager
from deviced_server.core.executor import Executor, key_of
from deviced_server.core.executor_cache import ExecutorCache
from deviced_server.core.leases import Leases
from deviced_server.core.model_store import ModelStore
from deviced_server.core.models import Preload, preload
from deviced_server.core.primitive_cache import PrimitiveCache
from deviced_server.core.sandboxes import close_when_idle
from deviced_server.core.single_flight import SingleFlight
from deviced_server.core.tenancy import Tenancy
from deviced_server.executor.link import Link
from deviced_server.executor.link_pb2 import Open, Reply, Stats
from deviced_server.executor.process import probe

log = logging.getLogger("deviced")

_LOSSES_REMEMBERED = 256
# While draining, a client that has been silent this long is taken to be between jobs.
_QUIET_SECONDS = 0.5


@dataclass(frozen=True)
class ExecutorSettings:
    opening: Open  # What every executor is told, besides its device.
    sandbox_idle_seconds: float
    models: ModelStore
    preloads: Sequence[Preload]


class Runtime:
    def __init__(
        self,
        job: str,
        devices: DeviceManager,
        primitives: PrimitiveCache,
        settings: ExecutorSettings,
    ) -> None:
        self.devices = devices
        self.primitives = primitives
        self.executors: ExecutorCache[Executor] = ExecutorCache()
        self.leases = Leases()
        self._job = job
        self._settings = settings
        self._preloads = [(devices.lookup(each.device), each) for each in settings.preloads]
        self._idle_watches: set[asyncio.Task[None]] = set()
        self._probes: SingleFlight[str, bytes] = SingleFlight()
        self._by_id: dict[int, Executor] = {}
        self._losses: dict[int, error_pb2.Error] = {}
        # A random start, so that an id kept from an earlier server names nothing here.
        first_id = 1 + secrets.randbelow(10**9)
        self._ids_given = range(first_id, first_id)

    async def get_or_create_executor(self, name: str, sandbox: bool) -> Executor:
        device = self.devices.lookup(name)
        opening = partial(self._open, device, sandbox)
        executor = await self.executors.get_or_create(key_of(device, sandbox), opening)
        executor.last_wanted = time.monotonic()
        return executor

    async def device_state(self, device: device_pb2.Device) -> device_pb2.DeviceState:
        question = "state", BACKENDS[device.device_type], device.SerializeToString().hex()
        probed = await self._probes.run(device.name, partial(asyncio.to_thread, probe, *question))
        state = device_pb2.DeviceState.FromString(probed)
        ours = [each for each in self.executors if each.device is device]
        state.memory_in_use = sum(each.totals.memory_in_use for each in await _stats_of(ours))
        pids = {each.link.pid for each in ours}
        for process in [each for each in state.other_processes if each.pid in pids]:
            state.other_processes.remove(process)
        return state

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
        return await _stats_of(self.executors, by_client)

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

    async def _open(self, device: device_pb2.Device, sandbox: bool) -> Executor:
        opening = Open(device=device, sandbox=sandbox)
        opening.MergeFrom(self._settings.opening)
        try:
            link = await Link.open(opening)
            link.check_alive()
        except Error as error:
            if not sandbox:
                self.devices.set_fault(device, error.to_proto().message)
            raise
        if not sandbox:
            self.devices.set_fault(device, "")
        self._ids_given = range(self._ids_given.start, self._ids_given.stop + 1)
        executor = Executor(
            self._ids_given[-1], device, link, self._job, sandbox, self._settings.models
        )
        self._by_id[executor.id] = executor
        link.on_news = partial(self._pass_on, executor)
        link.on_loss = partial(self._bury, executor)
        log.info("opened executor %d on %s, pid %d", executor.id, executor.key, link.pid)
        if sandbox:
            watching = close_when_idle(executor, self.leases, self._settings.sandbox_idle_seconds)
            self._idle_watches.add(task := asyncio.create_task(watching))
            task.add_done_callback(self._idle_watches.discard)
        for wanted in [each for its, each in self._preloads if its is device and not sandbox]:
            try:
                await preload(self.primitives, executor, wanted)
            except Error as error:  # The device serves without it.
                log.error("cannot load %s: %s", wanted.path, error)
        link.check_alive()
        return executor

    def _pass_on(self, executor: Executor, client: int, news: Reply) -> None:
        if lease := self.leases.by_client_id.get(client):
            if news.HasField("congested"):
                lease.backlog.set_congested(executor.id, news.congested)
                return
            for kind in ("stream_failure", "region_release", "kernel_output"):
                if news.notice.HasField(kind):
                    getattr(news.notice, kind).executor_id = executor.id
            lease.notify(news.notice)

    def _bury(self, executor: Executor, loss: error_pb2.Error) -> None:
        log.log(logging.INFO if executor.link.was_closed else logging.WARNING, "%s", loss.message)
        del self._by_id[executor.id]
        self._losses[executor.id] = loss
        if len(self._losses) > _LOSSES_REMEMBERED:
            del self._losses[next(iter(self._losses))]
        self.executors.forget(executor.key)
        if not executor.info.sandbox:
            self.devices.reincarnate(
                executor.device, "" if executor.link.was_closed else loss.message
            )
        self.primitives.drop_executor(executor.id)
        executor.containers.lose(loss)
        notice = queue_pb2.Notice(
            executor_loss=queue_pb2.ExecutorLoss(executor_id=executor.id, error=loss)
        )
        for lease in self.leases:
            lease.forget_executor(executor)
            lease.notify(notice)


async def _stats_of(executors: Iterable[Executor], by_client: bool = False) -> list[Stats]:
    asked = (executor.stats(by_client=by_client) for executor in executors)
    answers = await asyncio.gather(*asked, return_exceptions=True)
    return [each for each in answers if isinstance(each, Stats)]  # The others have just ended.
