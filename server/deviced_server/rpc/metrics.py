"""Prometheus metrics. No label holds text that a client has chosen."""

import asyncio
import collections
from collections.abc import Iterator

import grpc
import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from deviced.common.address import TcpAddress
from deviced.common.errors import Unavailable
from deviced_server.core.runtime import Runtime

_SCRAPE_SECONDS = 5
_BUCKETS = (0.0002, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10)

_OF_EXECUTORS = {
    "memory_in_use": ("memory_bytes", "Live arrays, models and running ops"),
    "memory_pooled": ("pooled_bytes", "Memory that is kept for reuse"),
    "streams": ("streams", "Open streams"),
    "queued_commands": ("queued_commands", "Commands that have not finished"),
    "commands": ("commands_total", "Commands that were accepted"),
    "busy_seconds": ("busy_seconds_total", "Time spent on commands, over all threads"),
}
_OF_CACHE = {
    "size": ("entries", "Cached primitives"),
    "bytes": ("bytes", "Their size"),
    "hits": ("hits_total", "Lookups that found a primitive"),
    "misses": ("misses_total", "Lookups that did not"),
    "disk_hits": ("disk_hits_total", "Misses that the disk served"),
    "builds": ("builds_total", "Misses that were built"),
    "evictions": ("evictions_total", "Evicted primitives"),
}


class Metrics:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._loop = asyncio.get_running_loop()
        self._registry = registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)
        self._seconds = prometheus_client.Histogram(
            "deviced_call_seconds",
            "Calls that have ended. One that was refused for its token has no method",
            ["method", "status"],
            registry=registry,
            buckets=_BUCKETS,
        )
        self._series: dict[tuple[str, grpc.StatusCode], prometheus_client.Histogram] = {}

    def serve(self, address: TcpAddress) -> TcpAddress:
        try:
            server, _ = prometheus_client.start_http_server(
                address.port, address.host.strip("[]"), self._registry
            )
        except OSError as cause:
            raise Unavailable(
                f"cannot serve metrics on {address}: {cause}", "CANNOT_LISTEN"
            ) from None
        return TcpAddress(address.host, server.server_port)

    def observe(self, method: str, code: grpc.StatusCode, seconds: float) -> None:
        if (series := self._series.get((method, code))) is None:
            series = self._series[method, code] = self._seconds.labels(method, code.name)
        series.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """The HTTP server's thread calls this."""
        yield from asyncio.run_coroutine_threadsafe(self._read(), self._loop).result(
            _SCRAPE_SECONDS
        )

    async def _read(self) -> list[Metric]:
        runtime, families = self._runtime, dict[str, GaugeMetricFamily | CounterMetricFamily]()

        def add(name: str, meaning: str, value: float, **labels: str) -> None:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = families.setdefault(
                name, kind(f"deviced_{name}", meaning, labels=list(labels))
            )
            family.add_metric(list(labels.values()), value)

        for device in runtime.devices.list_devices():
            name = device.name
            add(
                "device_healthy", "0 after a fault, or while drained", not device.fault, device=name
            )
            add("device_memory_limit_bytes", "Memory for arrays", device.memory_limit, device=name)
            lost = runtime.executors_lost[name]
            add("executors_lost_total", "Executors and sandboxes that died", lost, device=name)
        for executor, stats in (await runtime.executor_stats()).items():
            owner = executor.sandbox_of.name if executor.sandbox_of else ""
            where = {"device": executor.device.name, "sandbox": owner}
            for field, (name, meaning) in _OF_EXECUTORS.items():
                add(f"executor_{name}", meaning, getattr(stats.totals, field), **where)
            for identity, use in stats.identities.items():
                who = where | {"identity": identity}
                add("identity_memory_bytes", "Its part of the memory", use.array_bytes, **who)
                add("identity_busy_seconds_total", "Its part of the time", use.busy_seconds, **who)
        for identity, count in collections.Counter(x.identity.name for x in runtime.leases).items():
            add("clients", "Live leases", count, identity=identity)
        cache = runtime.primitives.stats()
        for field, (name, meaning) in _OF_CACHE.items():
            add(f"cache_{name}", meaning, getattr(cache, field))
        return list(families.values())
