"""Clients ride out a dead executor, a restart and a dropped connection."""

import asyncio
import concurrent.futures
import contextlib
import os
import random
import signal
import socket
import threading

import numpy as np
import psutil
import pytest

import deviced
from deviced.v1.lease_pb2 import CloseLeaseRequest
from support.models import dense, in_process
from support.modes import outcome
from support.oracle import assert_same
from support.processes import server_process, until, wait_until
from support.proxy import Proxy
from support.work import fail

X = np.random.default_rng(1).standard_normal((5, 4), "float32")
Y = in_process(dense(), x=X)["y"]
MODEL = deviced.OnnxModel(dense().SerializeToString())
LARGE = np.arange(600_000.0)  # Too large to be a graph's constant.
GRAPH = deviced.trace(lambda x: (x + LARGE).sum(), deviced.Spec((), "float64"))
TOKEN = {"DEVICED_ADMIN_TOKEN": "secret"}


class Restarting:
    def __init__(self, stack, address, *flags):
        self.address, self._stack, self._flags = address, stack, ("--listen", address, *flags)
        self.start()

    def start(self):
        self.process = self._stack.enter_context(server_process(*self._flags, env=TOKEN))

    def stop(self, how):
        self.process.send_signal(how)
        self.process.wait()

    def strike(self, blow, executor_pid):
        if blow == "executor":
            os.kill(executor_pid, signal.SIGKILL)
            wait_until(lambda: not psutil.pid_exists(executor_pid))
        else:
            self.stop(signal.SIGKILL if blow == "crash" else signal.SIGTERM)
            self.start()


@pytest.fixture(params=["lane", "grpc", "tcp"])
def server(request, short_dir):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = (
            f"127.0.0.1:{free.getsockname()[1]}" if request.param == "tcp" else f"{short_dir}/s"
        )
    flags = (
        "--lane",
        request.param == "lane",
        "--state-dir",
        short_dir / "state",
        "--drain-seconds",
        0,
    )
    with contextlib.ExitStack() as stack:
        yield Restarting(stack, address, *flags)


def test_what_knows_what_it_stands_for_heals(server):
    with deviced.connect(server.address, token="secret") as client:
        executor = client.get_or_create_executor("cpu:0")
        container = executor.container("c")
        container.put("model", executor.get_or_create_primitive(MODEL))
        model, graph = container.get("model"), executor.get_or_create_primitive(GRAPH)
        for blow in ("executor", "crash", "upgrade"):
            stream = executor.create_stream()
            array, event, pid = stream.upload(X), stream.record(), executor.pid
            stream.sync()
            server.strike(blow, pid)
            for use in (stream.sync, event.sync, lambda: np.asarray(array), lambda: array + 1):  # noqa: B023
                with pytest.raises(deviced.StateLost):
                    use()
            with executor.create_stream() as stream:
                assert_same(np.asarray(stream.run(model, X)["y"]), Y)
                assert np.asarray(stream.run(graph, np.float64(1))) == (LARGE + 1).sum()
                with pytest.raises(deviced.StateLost):
                    stream.run("add", array, 1)
            assert np.asarray(container.get_or_create("n", lambda: 7)) == 7
            assert (executor.pid != pid, model.cache_status) == (True, "disk")
            assert client.get_executor("cpu:0") is executor
            assert [each.id for each in client.list_clients()] == [client.id]


async def test_asyncio_heals_at_async_with_and_in_the_background(server):
    async with deviced.aio.connect(server.address, token="secret") as client:
        executor = await client.get_or_create_executor("cpu:0")
        model = await executor.get_or_create_primitive(MODEL)

        async def request():
            async with executor.create_stream() as stream:
                return await stream.download(stream.run(model, X)["y"])

        for blow in ("executor", "crash", "upgrade"):
            old = executor.create_stream()
            await asyncio.to_thread(server.strike, blow, executor.pid)
            await until(lambda: not old.ok())  # noqa: B023
            assert_same(await asyncio.gather(*(request() for _ in range(20))), [Y] * 20)
        assert len(await client.list_clients()) == 1

        old, pid = executor.create_stream(), executor.pid
        await asyncio.to_thread(server.strike, "executor", pid)
        await until(lambda: not old.ok())
        with pytest.raises(deviced.DeviceLost):
            executor.create_stream().upload(X)
        await until(lambda: executor.pid != pid)
        assert await (stream := executor.create_stream()).download(stream.upload(1)) == 1


async def test_healing_that_times_out_is_taken_up_again(own_address):
    async with deviced.aio.connect(own_address) as client:
        executor = await client.get_or_create_executor("cpu:0")
        model = await executor.get_or_create_primitive(MODEL)
        await executor.close()
        with deviced.connect(own_address) as other:
            successor = psutil.Process(other.get_or_create_executor("cpu:0").pid)
        successor.suspend()
        try:
            with pytest.raises(deviced.DeadlineExceeded):
                await executor.container().keys(timeout=0.5)
        finally:
            successor.resume()
        async with executor.create_stream() as stream:
            assert_same(await stream.download(stream.run(model, X)["y"]), Y)


def test_calls_wait_for_a_server_that_is_on_its_way_back(server):
    def request(_):
        with executor.create_stream() as stream:
            return np.asarray(stream.run("add", [1], 1))[0]

    with deviced.connect(server.address, token="secret") as client:
        executor = client.get_or_create_executor("cpu:0")
        old = executor.create_stream()
        old.sync()
        server.stop(signal.SIGTERM)
        wait_until(lambda: not old.ok())
        with pytest.raises(deviced.DeadlineExceeded):
            client.list_devices(timeout=0.2)
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = pool.map(request, range(8))
            server.start()
            assert list(results) == [2] * 8
        assert len(client.list_clients()) == 1


@pytest.fixture(scope="module")
def tcp_address():
    with deviced.local_server(listen="127.0.0.1:0", admin_token="secret") as address:
        yield address


@pytest.fixture
def proxy(tcp_address):
    with Proxy(tcp_address) as proxy:
        yield proxy


@pytest.fixture
def operator(tcp_address):
    with deviced.connect(tcp_address, token="secret") as client:
        yield client


@pytest.fixture(params=[deviced.connect, deviced.aio.connect], ids=["blocking", "asyncio"])
async def remote(request, proxy):
    """Its methods' results go through `outcome`."""
    client = await outcome(request.param(proxy.address, token="secret", lease_timeout=600))
    yield client
    await outcome(client.close())


async def test_each_command_runs_once_however_the_connection_is_cut(proxy, remote, operator):
    executor = await outcome(remote.get_or_create_executor("cpu:0"))
    chance, stream, lease = random.Random(0), executor.create_stream(), remote.id
    commands = operator.get_executor("cpu:0").stats().commands
    total, expected = stream.upload(np.zeros(2000, "int64")), 0
    for _ in range(25):
        proxy.bytes_until_cut = chance.randrange(1, 20_000)
        for _ in range(400):
            total = stream.run("add", total, step := chance.randrange(1000))
            expected += step
        assert (await outcome(stream.download(total)) == expected).all()
    assert (proxy.cuts > 10, remote.id) == (True, lease)
    assert operator.get_executor("cpu:0").stats().commands - commands in (10_001, 10_002)


@pytest.mark.parametrize("server_knows", [True, False])
async def test_notices_that_were_lost_come_again(proxy, remote, operator, server_knows):
    executor = await outcome(remote.get_or_create_executor("cpu:0"))
    stream, failing = executor.create_stream(), executor.create_stream()
    await outcome(stream.sync())
    commands = operator.get_executor("cpu:0").stats().commands
    proxy.swallows.add("down")
    fail(failing)

    def cut_once_it_has_run():
        wait_until(lambda: operator.get_executor("cpu:0").stats().commands >= commands + 5)
        proxy.cut(server_knows=server_knows)

    (cutting := threading.Thread(target=cut_once_it_has_run)).start()
    assert await outcome(stream.download(stream.run("add", [1], 1))) == [2]
    await until(lambda: not failing.ok())
    cutting.join()


async def test_a_long_lease_keeps_its_arrays_and_a_short_one_is_replaced(proxy, remote, operator):
    def attached():
        return {
            each.id: each.attached for each in operator.list_clients() if each.id != operator.id
        }

    with deviced.connect(proxy.address, token="secret", lease_timeout=0.5) as brief:
        lost = brief.get_or_create_executor("cpu:0").create_stream().upload([1])
        stream = (await outcome(remote.get_or_create_executor("cpu:0"))).create_stream()
        await outcome(stream.download(kept := stream.upload([5])))
        proxy.is_open = False
        proxy.cut()
        later = stream.run("add", kept, 1)
        await until(lambda: attached() == {remote.id: False})
        proxy.is_open = True
        assert await outcome(stream.download(later)) == [6]
        with pytest.raises(deviced.LeaseExpired):
            np.asarray(lost)
        assert brief.get_executor("cpu:0").create_stream().sync() is None


async def test_an_upload_that_is_cut_fails_its_stream_alone(proxy, remote):
    executor = await outcome(remote.get_or_create_executor("cpu:0"))
    stream, other = executor.create_stream(), executor.create_stream()
    await outcome(other.download(kept := other.upload([3])))
    proxy.bytes_until_cut = 3 << 20
    with pytest.raises((deviced.Unavailable, deviced.Cancelled, deviced.InvalidArgument)):
        await outcome(stream.download(stream.upload(np.ones(2 << 20))))
    assert await outcome(other.download(kept)) == [3]
    assert_same(await outcome(other.download(other.upload(LARGE))), LARGE)


@pytest.mark.parametrize("is_away", [False, True])
async def test_an_evicted_client_does_not_come_back(proxy, remote, operator, is_away):
    executor = await outcome(remote.get_or_create_executor("cpu:0"))
    if is_away:
        proxy.is_open = False
        proxy.cut()
    operator.evict_client(remote.id)
    proxy.is_open = True
    for _ in range(2):
        with pytest.raises(deviced.LeaseExpired, match="evicted"):
            await outcome(executor.stats())
    assert [each.id for each in operator.list_clients()] == [operator.id]


def test_a_turn_to_load_ends_with_its_half_open_connection(proxy):
    def load():
        proxy.cut(server_knows=False)
        raise KeyError

    with deviced.connect(proxy.address, token="secret") as client:
        container = client.get_or_create_executor("cpu:0").container()
        with pytest.raises(KeyError):
            container.get_or_create("x", load)
        wait_until(lambda: client._session.outbox.attempt)
        assert np.asarray(container.get_or_create("x", lambda: 1, timeout=15)) == 1


async def test_async_with_waits_for_a_server_that_has_crashed(server):
    async with deviced.aio.connect(server.address, token="secret") as client:
        executor = await client.get_or_create_executor("cpu:0")
        server.stop(signal.SIGKILL)
        await until(lambda: not client._session.is_ready())
        starting = asyncio.create_task(asyncio.to_thread(server.start))
        async with executor.create_stream() as stream:
            assert await stream.download(stream.upload(1)) == 1
        await starting


def test_closing_while_healing_leaves_no_lease(tcp_address, operator):
    for turn in range(30):
        client = deviced.connect(tcp_address, token="secret", name="closing")
        operator._session.stubs.leases.CloseLease(
            CloseLeaseRequest(lease_id=client._session.lease_id),
            metadata=[("authorization", "Bearer secret")],
        )
        wait_until(lambda: not client._session.is_ready())  # noqa: B023
        (closing := threading.Timer(turn / 10_000, client.close)).start()
        with contextlib.suppress(deviced.FailedPrecondition):
            client.list_devices()
        closing.join()
    assert "closing" not in [each.name for each in operator.list_clients()]
