import asyncio
import gc
import signal

import grpc
import pytest

import deviced
from support.processes import script, started, until, wait_until
from support.raw import Raw, declare, error_info, upload
from support.work import Gate

HOLDS_THINGS = """
    x = stream.upload(np.ones(1 << 20))
    sub = stream.create_sub_stream()
    sub.sync()
    print("holding")
    input()
    print(stream.download(stream.run("sum", x)))
"""


@pytest.fixture(scope="module")
def tcp_address():
    with deviced.local_server(listen="127.0.0.1:0", admin_token="secret") as address:
        yield address


def clients_named(client, name):
    return [each for each in client.list_clients() if each.name == name]


def test_a_killed_local_client_is_freed_at_once(address, client, executor):
    with started(*script(address, HOLDS_THINGS)) as process:
        (seen,) = clients_named(client, "script")
        assert (seen.pid, seen.peer, seen.attached) == (process.pid, "unix", True)
        assert (seen.streams, seen.arrays, seen.array_bytes) == (2, 1, 8 << 20)
    wait_until(lambda: not clients_named(client, "script"))
    assert (executor.stats().memory_in_use, executor.stats().streams) == (0, 0)


def test_a_tcp_lease_outlasts_its_connection_by_its_timeout(tcp_address):
    with deviced.connect(tcp_address, token="secret") as client:
        for timeout in (1, 3600):
            code = f"""
                import deviced
                client = deviced.connect("{tcp_address}", name="{timeout}", lease_timeout={timeout})
                stream = client.get_or_create_executor("cpu:0").create_stream()
                x = stream.upload([1.0]); stream.sync(); print("holding"); input()
            """
            with started(*script(tcp_address, code), env={"DEVICED_TOKEN": "secret"}):
                pass
        wait_until(lambda: not clients_named(client, "1"))
        wait_until(lambda: not clients_named(client, "3600")[0].attached)
        assert client.get_executor("cpu:0").memory_in_use() == 8


def test_a_stopped_client_outlasts_its_timeout(address):
    command = list(script(address, HOLDS_THINGS))
    command[-1] = command[-1].replace('name="script"', "lease_timeout=0.3")
    with started(*command) as process:
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(Exception, match="timed out"):
            process.wait(1)
        process.send_signal(signal.SIGCONT)
        assert process.communicate("\n")[0] == "1048576.0\n"


async def test_a_lease_with_no_streaming_call_lives_by_use(address, aio_client):
    async with grpc.aio.insecure_channel(address) as channel:
        raw = await Raw.open(channel, name="unary", timeout_seconds=1)
        await raw.enqueue(upload(1, 2, [5]), declare(1, 3, 1))
        waiting = raw.scoped("SyncStream", stream=1)  # A call under way counts as use.
        await asyncio.sleep(1.5)
        await raw.send_chunks(3, bytes(4))
        await waiting
        assert await raw.read(2) == [5]

        async def has_expired():
            return "unary" not in [each.name for each in await aio_client.list_clients()]

        await until(has_expired)
        with pytest.raises(grpc.RpcError) as failure:
            await raw.read(2)
        assert error_info(failure.value).reason == "LEASE_EXPIRED"


async def test_eviction_ends_waits_and_drops_queued_work(
    client, executor, aio_client, aio_executor
):
    stream = aio_executor.create_stream()
    stream.run("add", Gate(stream).array, stream.upload([1]))
    waiting = asyncio.create_task(stream.sync())
    await aio_executor.stats()
    client.evict_client(aio_client.id)
    with pytest.raises(deviced.LeaseExpired, match="evicted"):
        await waiting
    with pytest.raises(deviced.LeaseExpired):
        stream.upload([1])
    assert (executor.stats().queued_commands, executor.memory_in_use()) == (0, 0)
    with pytest.raises(deviced.NotFound):
        client.evict_client(aio_client.id)


async def test_a_client_lives_as_long_as_anything_it_handed_out(address, aio_client):
    async def count():
        return sum(each.name == "dropped" for each in await aio_client.list_clients())

    blocking = deviced.connect(address, name="dropped").get_or_create_executor("cpu:0")
    awaiting = await (await deviced.aio.connect(address, name="dropped")).get_executor("cpu:0")
    arrays = [each.create_stream().upload([1]) for each in (blocking, awaiting)]
    del blocking, awaiting
    gc.collect()
    assert await count() == 2
    arrays.clear()
    gc.collect()

    async def none_left():
        return await count() == 0

    await until(none_left)


@pytest.mark.parametrize("timeout", [-1, float("nan"), float("inf"), 1e9])
def test_a_bad_timeout_is_refused(address, timeout):
    with pytest.raises(deviced.InvalidArgument, match="timeout is up to 604,800 seconds"):
        deviced.connect(address, lease_timeout=timeout)
