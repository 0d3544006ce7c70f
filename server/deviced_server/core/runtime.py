"""All of a server's state, and what follows when one part of it ends."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from deviced.common import background
from deviced.common.errors import (
    DeviceLost,
    Error,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unauthenticated,
)
from deviced.common.recent import RecentEndings
from deviced.v1 import device_pb2, error_pb2, lease_pb2, queue_pb2
from deviced_server import logs
from deviced_server.backend_list import BACKENDS
from deviced_server.core import draining
from deviced_server.core.device_manager import DeviceManager
from deviced_server.core.executor import Executor, key_of
from deviced_server.core.executor_cache import ExecutorCache
from deviced_server.core.identities import Identities
from deviced_server.core.identity import Identity, caller
from deviced_server.core.leases import Leases
from deviced_server.core.model_store import ModelStore
from deviced_server.core.models import Preload, preload
from deviced_server.core.primitive_cache import PrimitiveCache
from deviced_server.core.sandboxes import close_when_idle
from deviced_server.core.single_flight import SingleFlight
from deviced_server.core.tenancy import Tenancy
from deviced_server.executor.link import Link
from deviced_server.executor.link_pb2 import Call, Open, Reply, Stats
from deviced_server.executor.process import probe

_LOSSES_REMEMBERED = 256
_LAST_WORDS_SECONDS = 0.2  # In which calls on a lease hear why it has ended.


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
        identities: Identities,
        settings: ExecutorSettings,
    ) -> None:
        self.devices = devices
        self.primitives = primitives
        self.executors: ExecutorCache[Executor] = ExecutorCache()
        self.leases = Leases()
        self.identities = identities
        self.drains = draining.Drains(devices, self._on)
        self.executors_lost = Counter[str]()  # By device.
        identities.on_revoked, identities.on_changed = self._expel, self._tell_terms
        self._job = job
        self._settings = settings
        self._preloads = [(devices.lookup(each.device), each) for each in settings.preloads]
        self._probes: SingleFlight[str, bytes] = SingleFlight()
        self._by_id: dict[int, Executor] = {}
        self._losses = RecentEndings[int](_LOSSES_REMEMBERED)
        # A random start, so that an id kept from an earlier server names nothing here.
        first_id = 1 + secrets.randbelow(10**9)
        self._ids_given = range(first_id, first_id)

    async def get_or_create_executor(self, name: str, sandbox: Identity | None = None) -> Executor:
        if (device := self.devices.lookup(name)) in self.drains:
            raise draining.refusal(device)
        opening = partial(self._open, device, sandbox)
        executor = await self.executors.get_or_create(key_of(device, sandbox), opening)
        executor.last_wanted = time.monotonic()
        return executor

    async def device_state(self, device: device_pb2.Device) -> device_pb2.DeviceState:
        question = "state", BACKENDS[device.device_type], device.SerializeToString().hex()
        probed = await self._probes.run(device.name, partial(asyncio.to_thread, probe, *question))
        state = device_pb2.DeviceState.FromString(probed)
        ours = self._on(device)
        state.memory_in_use = sum(x.totals.memory_in_use for x in (await _stats_of(ours)).values())
        pids = {each.link.pid for each in ours}
        for process in [each for each in state.other_processes if each.pid in pids]:
            state.other_processes.remove(process)
        return state

    def executor(self, executor_id: int) -> Executor:
        if executor := self._by_id.get(executor_id):
            if executor.sandbox_of and not executor.is_seen_by(caller.get(executor.sandbox_of)):
                raise PermissionDenied("that sandbox is another identity's", "NOT_YOURS")
            return executor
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

    async def executor_stats(self, *, by_client: bool = False) -> dict[Executor, Stats]:
        return await _stats_of(self.executors, by_client)

    async def drain(self) -> None:
        """Takes no new clients, and returns when those present have nothing under way."""
        self.leases.is_draining = True
        while await self._is_busy():
            await asyncio.sleep(draining.QUIET_SECONDS / 10)

    async def close(self) -> None:
        for lease in self.leases:
            lease.end("the server stopped")
        await asyncio.gather(*(e.link.close("stopped with its server") for e in self.executors))

    async def _is_busy(self) -> bool:
        has_work = any(
            stats.totals.queued_commands for stats in (await self.executor_stats()).values()
        )
        quiet_since = time.monotonic() - draining.QUIET_SECONDS
        return has_work or any(
            lease.calls_in_flight or lease.backlog.reply_bytes or lease.last_used > quiet_since
            for lease in self.leases
        )

    def _on(self, device: device_pb2.Device) -> list[Executor]:
        return [each for each in self._by_id.values() if each.device is device]

    def _expel(self, identity: Identity) -> None:
        identity.is_revoked = True
        for lease in [each for each in self.leases if each.identity is identity]:
            lease.end("its token was revoked", is_final=True)
        asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, identity.cancel_calls)
        for executor in self._by_id.values():
            if compartment := executor.compartments.pop(identity, None):
                compartment.containers.lose(Unauthenticated("the token was revoked").to_proto())
            if executor.sandbox_of is identity:
                background.start(executor.link.close("was closed, as its token was revoked"))
        self.primitives.drop_identity(identity.key)

    def _tell_terms(self, identity: Identity) -> None:
        for executor in self._by_id.values():
            if compartment := executor.compartments.get(identity):
                executor.link.send(Call(change_terms=compartment.terms))

    async def _open(self, device: device_pb2.Device, sandbox: Identity | None) -> Executor:
        opening = Open(device=device, sandbox=bool(sandbox))
        opening.MergeFrom(self._settings.opening)
        try:
            link = await Link.open(opening)
            link.check_alive()
        except Error as error:
            if not sandbox:
                self.devices.set_fault(device, error.to_proto().message)
            raise
        if device in self.drains or (sandbox and sandbox.is_revoked):  # Meanwhile.
            await link.close("was no longer wanted")
            raise draining.refusal(device)
        if not sandbox:
            self.devices.set_fault(device, "")
        self._ids_given = range(self._ids_given.start, self._ids_given.stop + 1)
        executor = Executor(
            self._ids_given[-1], device, link, self._job, sandbox, self._settings.models
        )
        self._by_id[executor.id] = executor
        link.on_news = partial(self._pass_on, executor)
        link.on_loss = partial(self._bury, executor)
        logs.info("executor opened", executor=executor.id, device=executor.key, pid=link.pid)
        if sandbox:
            background.start(
                close_when_idle(executor, self.leases, self._settings.sandbox_idle_seconds)
            )
        for wanted in [each for its, each in self._preloads if its is device and not sandbox]:
            try:
                await preload(self.primitives, executor.compartment(self.identities.owner), wanted)
            except Error as error:  # The device serves without it.
                logs.warning("cannot load a model", file=wanted.path, cause=error)
        link.check_alive()
        return executor

    def _pass_on(self, executor: Executor, client: int, news: Reply) -> None:
        if news.HasField("shortage"):
            owner = news.shortage.key if news.shortage.HasField("key") else None
            self.primitives.evict_models(executor.id, owner)
        elif lease := self.leases.by_client_id.get(client):
            if news.HasField("congested"):
                lease.backlog.set_congested(executor.id, news.congested)
                return
            for kind in ("stream_failure", "region_release", "kernel_output"):
                if news.notice.HasField(kind):
                    getattr(news.notice, kind).executor_id = executor.id
            lease.notify(news.notice)

    def _bury(self, executor: Executor, loss: error_pb2.Error) -> None:
        device, was_closed = executor.device, executor.link.was_closed
        report = logs.info if was_closed else logs.warning
        report("executor ended", executor=executor.id, cause=loss.message)
        self.executors_lost[device.name] += not was_closed
        del self._by_id[executor.id]
        self._losses.add(executor.id, loss)
        self.executors.forget(executor.key)
        if not executor.info.sandbox:
            fault = draining.FAULT if device in self.drains else "" if was_closed else loss.message
            self.devices.reincarnate(device, fault)
        self.primitives.drop_executor(executor.id)
        for compartment in executor.compartments.values():
            compartment.containers.lose(loss)
        executor.compartments.clear()
        notice = queue_pb2.Notice(
            executor_loss=queue_pb2.ExecutorLoss(executor_id=executor.id, error=loss)
        )
        for lease in self.leases:
            lease.forget_executor(executor)
            lease.notify(notice)


async def _stats_of(
    executors: Iterable[Executor], by_client: bool = False
) -> dict[Executor, Stats]:
    asked = {executor: executor.stats(by_client=by_client) for executor in executors}
    answers = zip(asked, await asyncio.gather(*asked.values(), return_exceptions=True), strict=True)
    # The others have just ended.
    return {executor: x for executor, x in answers if isinstance(x, Stats)}
