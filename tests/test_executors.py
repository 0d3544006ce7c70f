import asyncio
import contextlib
import ctypes
import os
import resource
import signal
from functools import partial

import numpy as np
import psutil
import pytest

import deviced
from support.processes import is_gone, server_process, until, wait_until
from support.work import Gate, occupy


@pytest.fixture
async def client(own_address):
    async with deviced.aio.connect(own_address) as client:
        yield client


@pytest.fixture
async def server(client):
    return psutil.Process((await client.server_info()).pid)


async def opening_children(server, count):
    await until(lambda: len(server.children()) == count)
    return server.children()


async def test_get_never_creates(client, server):
    with pytest.raises(deviced.NotFound, match="no executor is open on /job"):
        await client.get_executor("cpu:0")
    assert server.children() == []
    executor = await client.get_or_create_executor("cpu:0")
    assert await client.get_executor("/device:CPU:0") is executor
    assert await client.list_executors() == [executor]


async def test_racing_clients_open_one_process(own_address, server):
    async with contextlib.AsyncExitStack() as stack:
        connect = deviced.aio.connect
        clients = [await stack.enter_async_context(connect(own_address)) for _ in range(16)]
        executors = await asyncio.gather(*(c.get_or_create_executor("cpu:0") for c in clients * 4))
    (child,) = server.children()
    assert {(each.id, each.pid) for each in executors} == {(executors[0].id, child.pid)}


async def test_a_slow_opening_holds_up_no_other_device_and_survives_its_caller(client, server):
    first = asyncio.create_task(client.get_or_create_executor("cpu:0"))
    (child,) = await opening_children(server, 1)
    child.suspend()
    second = asyncio.create_task(client.get_or_create_executor("cpu:0"))
    await client.get_or_create_executor("cpu:1")
    with pytest.raises(deviced.NotFound):
        await client.get_executor("cpu:0")
    first.cancel()
    child.resume()
    assert (await second).pid == child.pid


async def test_an_opening_that_dies_is_retried(client, server):
    opening = asyncio.create_task(client.get_or_create_executor("cpu:0"))
    (child,) = await opening_children(server, 1)
    child.kill()
    with pytest.raises(deviced.Unavailable, match=r"cannot open .*signal 9"):
        await opening
    assert (await client.get_or_create_executor("cpu:0")).pid != child.pid


async def test_an_opening_that_cannot_spawn_is_retried(client, server):
    limits = server.rlimit(resource.RLIMIT_NOFILE)
    server.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    with pytest.raises(deviced.Unavailable, match="Too many open files"):
        await client.get_or_create_executor("cpu:0")
    server.rlimit(resource.RLIMIT_NOFILE, limits)
    assert (await client.get_or_create_executor("cpu:0")).pid == server.children()[0].pid


async def test_a_killed_executor_costs_only_its_own_users(client):
    doomed, other = [await client.get_or_create_executor(f"cpu:{each}") for each in "01"]
    stream, bystander = doomed.create_stream(), other.create_stream()
    small, kept = stream.run("add", [1], 1), bystander.run("add", [1], 1)
    await doomed.container("weights").put("w", small)
    gate = Gate(stream)
    large = stream.run("zeros", shape=1 << 20)
    waits = [stream.sync(), stream.download(gate.array), stream.download(large)]
    waits += [stream.record().sync(), doomed.container().put("x", large)]
    waiting = asyncio.gather(*waits, return_exceptions=True)
    copied = bystander.parent.create_stream().copy_from(large)
    await doomed.stats()

    os.kill(doomed.pid, signal.SIGKILL)

    for outcome in await waiting:
        assert isinstance(outcome, deviced.DeviceLost)
        assert "signal 9" in str(outcome)
    assert isinstance(stream.error, deviced.DeviceLost)
    with pytest.raises(deviced.DeviceLost):
        stream.run("add", small, 1)
    with pytest.raises(deviced.DeviceLost):
        await bystander.download(copied)
    assert await bystander.download(kept) == [2]
    assert {each.executor_id for each in await client.primitive_cache.entries()} == {other.id}

    old_id, old_device = doomed.id, doomed.device
    fresh = await client.get_or_create_executor("cpu:0")
    assert (fresh is doomed, fresh.id == old_id) == (True, False)
    assert fresh.device.incarnation != old_device.incarnation
    assert (await client.lookup_device("cpu:1")).incarnation == other.device.incarnation
    assert await fresh.container("weights").keys() == []
    again = fresh.create_stream()
    assert await again.download(again.run("add", [1], 1)) == [2]
    with pytest.raises(deviced.DeviceLost):
        again.run("add", small, 1)


def test_a_client_that_is_held_back_or_uploading_hears_of_the_loss(own_address):
    with deviced.connect(own_address) as client:
        for work in ([1], np.ones(1 << 20)):
            executor = client.get_or_create_executor("cpu:0")
            stream = executor.create_stream()
            Gate(stream)
            os.kill(executor.pid, signal.SIGKILL)
            with pytest.raises(deviced.DeviceLost):  # noqa: PT012
                for _ in range(100_000):
                    stream.upload(work)


async def test_closing_ends_the_process(client):
    executor = await client.get_or_create_executor("cpu:0")
    stream = executor.create_stream()
    occupy(stream)
    await executor.close()
    assert not psutil.pid_exists(executor.pid)
    with pytest.raises(deviced.DeviceLost, match="closed on request"):
        await stream.sync()
    assert await client.list_executors() == []


def keep_link_open(server_pid, request):
    """Takes copies of the server's end of the link, so that its executor sees no end of file."""
    pidfd, pidfd_getfd = os.pidfd_open(server_pid), 438
    request.addfinalizer(partial(os.close, pidfd))
    for each in psutil.Process(server_pid).net_connections("unix"):
        if not each.laddr:
            if (copy := ctypes.CDLL(None).syscall(pidfd_getfd, pidfd, each.fd, 0)) < 0:
                pytest.skip("needs the right to copy a child's descriptors")
            request.addfinalizer(partial(os.close, copy))


@pytest.mark.parametrize("state", ["idle", "busy", "deaf"])
def test_no_executor_outlives_a_killed_server(short_dir, lane, state, request):
    with (
        server_process("--listen", short_dir / "s", "--lane", lane) as server,
        deviced.connect(server.address, reconnect_timeout=0.1) as client,
    ):
        executor = client.get_or_create_executor("cpu:0")
        stream = executor.create_stream()
        if state == "busy":
            occupy(stream)
            executor.stats()
        elif state == "deaf":
            keep_link_open(server.pid, request)
        server.kill()
        wait_until(lambda: is_gone(executor.pid))
        with pytest.raises(deviced.StateLost):
            stream.sync()
        for use in (executor.container().keys, executor.stats, client.list_devices):
            with pytest.raises(deviced.Unavailable, match="no deviced server answers"):
                use()
