"""Finds the machine's devices. Each back end has a child, so a broken driver costs only it."""

import importlib.util
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from deviced.common.errors import Unavailable
from deviced.v1.device_pb2 import Finding
from deviced_server.backend_list import ACCELERATORS
from deviced_server.executor.process import probe


def discover(host_devices: int, host_memory: int, accelerators: Collection[str]) -> list[Finding]:
    """The devices have local names."""
    with ThreadPoolExecutor() as threads:
        others = threads.map(
            _ask_accelerator, ACCELERATORS, [x in accelerators for x in ACCELERATORS]
        )
        findings = [
            Finding.FromString(probe("discover", "host", host_devices, host_memory)),
            *others,
        ]
    served: set[str] = set()
    for backend, finding in zip(("host", *ACCELERATORS), findings, strict=True):
        finding.backend = backend
        leave_out_served(finding, served)
        served.update(filter(None, (each.locality.pci_address for each in finding.devices)))
        for number, device in enumerate(finding.devices):
            device.name = f"{device.device_type}:{number}"
    return findings


def leave_out_served(finding: Finding, pci_addresses: Collection[str]) -> None:
    for device in [x for x in finding.devices if x.locality.pci_address in pci_addresses]:
        finding.problems.append(f"{device.description.model} is left out, as CUDA serves it")
        finding.devices.remove(device)


def _ask_accelerator(backend: str, is_wanted: bool) -> Finding:
    if not is_wanted:
        return Finding(problems=["--accelerators leaves it out"])
    if missing := [each for each in ACCELERATORS[backend] if not importlib.util.find_spec(each)]:
        return Finding(
            problems=[f"{missing[0]} is not installed; install deviced with its extra `{backend}`"]
        )
    try:
        return Finding.FromString(probe("discover", backend))
    except Unavailable as failure:
        return Finding(
            problems=[f"{failure}; reinstall the driver, or leave it out of --accelerators"]
        )
