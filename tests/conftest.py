import os
import tempfile
from pathlib import Path

import grpc
import hypothesis
import pytest

import deviced
from support.devices import EVERY_ACCELERATOR
from support.oracle import downloaded
from support.raw import Raw
from support.team import team_server

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")
    parser.addoption(
        "--expect-devices", default="", help="fail without these, as in gpu:0,opencl:0"
    )
    parser.addoption("--thorough", action="store_true", help="run every case of the slow tests")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def _no_settings_from_the_shell(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [each for each in os.environ if each.startswith("DEVICED_")]:
            patch.delenv(name)
        patch.setenv("DEVICED_ACCELERATORS", "none")  # Those tests that want them ask for them.
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", params=["on", "off"], ids=["lane", "grpc"])
def lane(request):
    """Whatever uses a server runs with the same-host lane, and through gRPC alone."""
    return request.param


@pytest.fixture(scope="session")
def address(lane):
    """A server with two devices, for tests that leave it as they found it."""
    with deviced.local_server(host_devices=2, lane=lane) as address:
        yield address


@pytest.fixture
def own_address(lane):
    """The same, for tests that kill executors or count what the server has done."""
    with deviced.local_server(host_devices=2, lane=lane) as address:
        yield address


@pytest.fixture
def client(address):
    with deviced.connect(address) as client:
        yield client
        client.clear_containers([each.name for each in client.list_containers()])


@pytest.fixture
def executor(client):
    return client.get_or_create_executor("cpu:0")


@pytest.fixture
def stream(executor):
    return executor.create_stream()


@pytest.fixture(scope="session")
def machine():
    """A client of a server with every device, for tests where the route does not matter."""
    with (
        deviced.local_server(accelerators=EVERY_ACCELERATOR, disk_cache_bytes=0) as address,
        deviced.connect(address) as client,
    ):
        yield client


@pytest.fixture
def whole_host(machine):
    return machine.get_or_create_executor("cpu:0")


@pytest.fixture
def fused(whole_host):
    """Runs a function as a graph, and downloads its results."""

    def run(function, *operands, **fixed):
        stream = whole_host.create_stream()
        return downloaded(stream.run(function, *operands, **fixed))

    return run


@pytest.fixture
async def aio_client(address, client):
    async with deviced.aio.connect(address) as aio_client:
        yield aio_client


@pytest.fixture
async def aio_executor(aio_client):
    return await aio_client.get_or_create_executor("cpu:0")


@pytest.fixture
async def raw(address):
    async with grpc.aio.insecure_channel(address) as channel:
        raw = await Raw.open(channel)
        yield raw
        await raw.close()


@pytest.fixture
def short_dir():
    """pytest's own directories can be too long for a socket's path."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


@pytest.fixture
def team(short_dir):
    with team_server(short_dir, host_memory="256MiB", metrics="127.0.0.1:0") as team:
        yield team
