"""The machine's devices, by any of their names."""

import asyncio
import functools
import secrets
from collections.abc import AsyncIterator, Iterable, Sequence

from deviced.common import limits
from deviced.common.device_name import DeviceName, canonical_type
from deviced.common.errors import InvalidArgument, NotFound
from deviced.v1.device_pb2 import Device, Finding


class DeviceManager:
    """The set of devices is fixed. Only their health and incarnations change."""

    def __init__(self, task: DeviceName, findings: Sequence[Finding]) -> None:
        self.findings = findings
        self._changed = asyncio.Event()
        self._devices: dict[DeviceName, Device] = {}
        for device in (each for finding in findings for each in finding.devices):
            local = DeviceName.parse(device.name)
            name = DeviceName(task.job, task.replica, task.task, local.type, local.id)
            if not name.is_complete or name in self._devices:
                raise InvalidArgument(f"the device name {name} is incomplete or taken")
            device.name = str(name)
            self.reincarnate(device)
            self._devices[name] = device
        self._match = functools.lru_cache(1024)(self._match_anew)

    def list_devices(self, pattern: str = "") -> tuple[Device, ...]:
        return self._match(pattern)

    def lookup(self, name: str) -> Device:
        found = self._match(name)
        if not name.strip(" /"):
            raise InvalidArgument("no device was named; try 'cpu:0'", "BAD_DEVICE_NAME")
        if len(found) == 1:
            return found[0]
        if found:
            message = f"{name!r} is ambiguous: it matches {_names(found)}"
            raise InvalidArgument(message, "AMBIGUOUS_DEVICE")
        message = f"{name!r} is an unknown device; this server has {_names(self.list_devices())}"
        raise NotFound(message, "UNKNOWN_DEVICE")

    def count(self, device_type: str) -> int:
        wanted = canonical_type(device_type)
        return sum(device.device_type == wanted for device in self._devices.values())

    def debug_string(self) -> str:
        return "".join(f"{device.name}\n" for device in self._devices.values())

    def mapping_string(self) -> str:
        return "".join(
            f"{device.name} -> {device.physical_device_desc}\n"
            for device in self._devices.values()
            if device.physical_device_desc
        )

    def reincarnate(self, device: Device, fault: str = "") -> None:
        device.incarnation = 1 + secrets.randbelow(2**64 - 1)
        self.set_fault(device, fault)

    def set_fault(self, device: Device, fault: str) -> None:
        device.fault = fault
        self._changed.set()
        self._changed = asyncio.Event()

    async def watch(self, pattern: str) -> AsyncIterator[Device]:
        """Yields each device, and again when it has changed. A slow reader gets the latest."""
        seen: dict[str, tuple[int, str]] = {}
        while True:
            changed = self._changed
            for device in self.list_devices(pattern):
                if seen.get(device.name) != (state := (device.incarnation, device.fault)):
                    seen[device.name] = state
                    yield device
            await changed.wait()

    def _match_anew(self, text: str) -> tuple[Device, ...]:
        limits.check_name("a device's name", text)
        pattern = DeviceName.parse_loosely(text)
        return tuple(device for name, device in self._devices.items() if pattern.matches(name))


def _names(devices: Iterable[Device]) -> str:
    return ", ".join(device.name for device in devices) or "none"
