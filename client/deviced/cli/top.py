"""`deviced top`: a live view of devices, clients, memory, queues and hit rates."""

import contextlib
import shutil
import sys
import time
from dataclasses import dataclass
from typing import Any, Self

from deviced.cli.output import Report, clipped, plain
from deviced.common.errors import InvalidArgument, StateLost
from deviced.common.sizes import format_seconds, format_size
from deviced.objects.client import Client
from deviced.objects.records import CacheStats, ClientInfo, Device, ExecutorStats

_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"  # A screen with no cursor.
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"
_INVERSE, _NORMAL = "\x1b[7m", "\x1b[m"
_FIRST_SECONDS = 0.3
_BAR_CELLS = 12
_NAME_CELLS = 32

_DEVICE_COLUMNS = [
    "device",
    "memory",
    "limit",
    "use",
    "busy",
    "commands/s",
    "queued",
    "streams",
    "state",
]
_CLIENT_COLUMNS = [
    "id",
    "identity",
    "from",
    "busy",
    "array_bytes",
    "arrays",
    "queued",
    "streams",
    "name",
]


@dataclass(frozen=True)
class _Sample:
    moment: float
    devices: list[Device]
    executors: dict[int, tuple[Device, str, ExecutorStats]]  # With a sandbox's identity.
    clients: dict[int, ClientInfo]
    cache: CacheStats

    @classmethod
    def of(cls, client: Client) -> Self:
        executors = {}
        for each in client.list_executors():
            with contextlib.suppress(StateLost):
                executors[each.id] = each.device, each.identity, each.stats()
        clients = {each.id: each for each in client.list_clients() if each.id != client.id}
        cache = client.primitive_cache.stats()
        return cls(time.monotonic(), client.list_devices(), executors, clients, cache)


def top(client: Client, interval: float, once: bool) -> Report:
    """watch devices, clients, memory, queues and hit rates, until Ctrl-C"""
    if not 0.1 <= interval <= 3600:
        raise InvalidArgument("--interval is from 0.1s to 1h")
    before = _Sample.of(client)
    if once or not sys.stdout.isatty():
        time.sleep(interval)
        return _compared(client, before, _Sample.of(client))
    print(_ENTER, end="")
    try:
        time.sleep(min(interval, _FIRST_SECONDS))
        while True:
            _draw(_compared(client, before, before := _Sample.of(client)).text.split("\n"))
            time.sleep(interval)
    finally:
        print(_LEAVE, end="", flush=True)


def _draw(lines: list[str]) -> None:
    width, height = shutil.get_terminal_size()
    if len(lines) > height:
        lines[height - 1 :] = [f"... and {len(lines) - height + 1} more"]
    shown = (
        f"{_INVERSE}{line:{width}.{width}}{_NORMAL}"
        if line.startswith(("DEVICE ", "ID "))
        else clipped(line, width - 1) + _CLEAR_LINE
        for line in lines
    )
    print(_HOME + "\n".join(shown) + _CLEAR_BELOW, end="", flush=True)


def _compared(client: Client, before: _Sample, now: _Sample) -> Report:
    """Rates are those between the two samples. `busy` counts each of the device's threads."""

    def rate(later: Any, earlier: Any, field: str) -> float:
        change: float = getattr(later, field) - getattr(earlier, field, 0)
        return max(change, 0) / (now.moment - before.moment)

    devices: list[dict[str, Any]] = []
    for device in now.devices:
        opened = {n: x for n, x in now.executors.items() if x[0].name == device.name}
        idle = {"device": device.local_name, "state": device.fault or "closed"}
        devices += [dict.fromkeys(_DEVICE_COLUMNS) | idle] * (not opened)
        for number, (_, identity, stats) in opened.items():
            earlier = before.executors.get(number, [None])[-1]
            full = round(_BAR_CELLS * min(stats.memory_in_use / device.memory_limit, 1))
            values = [
                device.local_name,
                stats.memory_in_use,
                format_size(device.memory_limit),
                f"[{'|' * full:{_BAR_CELLS}}]",
                rate(stats, earlier, "busy_seconds"),
                rate(stats, earlier, "commands"),
                stats.queued_commands,
                stats.streams,
                f"sandbox of {identity}" if identity else device.fault or "open",
            ]
            devices.append(dict(zip(_DEVICE_COLUMNS, values, strict=True)))

    clients = []
    for each in now.clients.values():
        where = f"pid {each.pid}" if each.peer == "unix" else each.peer
        busy = rate(each, before.clients.get(each.id), "busy_seconds")
        held = [each.array_bytes, each.arrays, each.queued_commands, each.streams]
        values = [
            each.id,
            each.identity,
            where,
            busy,
            *held,
            clipped(plain(each.name), _NAME_CELLS),
        ]
        clients.append(dict(zip(_CLIENT_COLUMNS, values, strict=True)))
    clients.sort(key=lambda each: (each["busy"], each["array_bytes"]), reverse=True)

    info, cache = client.server_info(), now.cache
    hits, misses = (rate(cache, before.cache, each) for each in ("hits", "misses"))
    age, size = format_seconds(info.uptime_seconds), format_size(cache.bytes)
    parts = [
        f"deviced {info.version} at {plain(client.address)}, up {age}",
        Report(devices, _DEVICE_COLUMNS).as_text(),
        f"Primitive cache: {cache.size:,} of {cache.capacity:,} entries, {size}; "
        f"hits {_share(hits, misses)} now, {_share(cache.hits, cache.misses)} in all",
        Report(clients, _CLIENT_COLUMNS, "No other client is connected.").as_text(),
    ]
    records = {"devices": devices, "clients": clients, "cache": vars(cache)}
    return Report(records, text="\n\n".join(parts))


def _share(hits: float, misses: float) -> str:
    return f"{hits / (hits + misses):.1%}" if hits + misses else "-"
