"""Which devices a run tests. One that it was told to expect must be there."""

import functools

import pytest

import deviced
from deviced_server.backend_list import ACCELERATORS, BACKENDS
from deviced_server.discovery import discover

EVERY_ACCELERATOR = ",".join(ACCELERATORS)


def expected(config):
    return list(filter(None, config.getoption("--expect-devices").lower().split(",")))


def tested_devices(config):
    """OpenCL is always among them, so that its absence shows as a skip."""
    return list(dict.fromkeys(["cpu:0", "opencl:0", *_present(), *expected(config)]))


def open_executor(config, client, device, **options):
    try:
        return client.get_or_create_executor(device, **options)
    except deviced.NotFound:
        backend = BACKENDS[device.partition(":")[0].upper()]
        problems = "; ".join(next(x.problems for x in client.diagnose() if x.backend == backend))
        give_up = pytest.fail if device in expected(config) else pytest.skip
        give_up(f"needs {device}: {problems}")


@functools.cache
def _present():
    findings = discover(1, 0, ACCELERATORS)
    return [each.devices[0].name.lower() for each in findings if each.devices]
