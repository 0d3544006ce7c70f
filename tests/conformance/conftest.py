"""The tests in this folder run on every kind of device that is present, or is expected to be."""

import collections
import itertools

import pytest

from support.devices import open_executor, tested_devices
from support.oracle import downloaded


def pytest_generate_tests(metafunc):
    devices = tested_devices(metafunc.config)
    if "device" in metafunc.fixturenames:
        needs_accelerator = metafunc.definition.get_closest_marker("accelerators")
        metafunc.parametrize("device", devices[1:] if needs_accelerator else devices)


def pytest_collection_modifyitems(config, items):
    """Each case of test_results.py compiles many kernels, so an accelerator gets every third."""
    turns = collections.defaultdict(itertools.count)

    def is_kept(item):
        device = getattr(item, "callspec", None) and item.callspec.params.get("device")
        if item.path.name != "test_results.py" or device in (None, "cpu:0"):
            return True
        return next(turns[item.originalname, device]) % 3 == 0

    if not config.getoption("--thorough"):
        items[:] = filter(is_kept, items)


@pytest.fixture
def executor(request, machine, device):
    return open_executor(request.config, machine, device)


@pytest.fixture
def lacks(executor):
    return executor.device.description.lacks


@pytest.fixture
def fused(executor):
    """Runs a function as a graph, and downloads its results."""
    return lambda *call, **fixed: downloaded(executor.create_stream().run(*call, **fixed))


@pytest.fixture
def some(request, device):
    """Thins out a list of cases where each costs a slow compile, unless --thorough is given."""
    is_quick = device.startswith("cpu") or request.config.getoption("--thorough")
    return lambda cases, every: list(cases)[:: 1 if is_quick else every]
