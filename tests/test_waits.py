"""Every wait can be bounded and interrupted, even behind bytes that are stuck in its connection."""

import asyncio
import contextlib
import inspect
import signal
import socket
import sys
import textwrap
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest

import deviced
from support.models import dense
from support.modes import outcome
from support.processes import PATIENCE, script, server_process, started, wait_until
from support.proxy import Proxy
from support.work import Gate

SPEC = deviced.Spec((), "float64")
SMALL_GRAPH = deviced.trace(lambda x: x + 1, SPEC)
# Its request is more than a connection holds.
LARGE_GRAPH = deviced.trace(lambda x: x + np.arange(200_000.0), SPEC)
MODEL = deviced.OnnxModel(dense().SerializeToString())
ROUTES = {"lane": {"lane": "on"}, "grpc": {"lane": "off"}, "tcp": {"listen": "127.0.0.1:0"}}
MOMENT = 0.01


@contextlib.contextmanager
def stopped(pid):
    (server := psutil.Process(pid)).suspend()
    try:
        wait_until(lambda: server.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        server.resume()


@pytest.fixture(scope="module", params=ROUTES)
def server(request):
    """Its address, and how to make it silent for a block."""
    with deviced.local_server(admin_token="secret", **ROUTES[request.param]) as address:
        if request.param == "tcp":
            with Proxy(address, is_narrow=True) as proxy:
                yield proxy.address, proxy.stalled
        else:
            with deviced.connect(address) as client:
                pid = client.server_info().pid
            yield address, partial(stopped, pid)


@pytest.fixture(params=[deviced.connect, deviced.aio.connect], ids=["blocking", "asyncio"])
def connect(request, server):
    return partial(request.param, server[0], token="secret")


@pytest.fixture
async def either(connect):
    client = await outcome(connect())
    yield client
    await outcome(client.close())


async def methods_that_wait(client):
    """Each with its arguments. None does harm if it reaches the server late."""
    executor = await outcome(client.get_or_create_executor("cpu:0"))
    model = await outcome(executor.get_or_create_primitive(MODEL))
    analyses = await outcome(executor.fusion_analyses(SMALL_GRAPH))
    container, stream = executor.container(), executor.create_stream()
    cache, tokens = client.primitive_cache, client.tokens
    small, large, event = stream.upload([1]), stream.upload(np.ones(1 << 19)), stream.record()
    late = stream.run(model, np.ones((1, 4), "float32"))["y"]
    await outcome(stream.sync())
    views = [(container.view, "x"), (container.views,)] if client._session.lane else []
    bare = [
        *(client.list_devices, client.debug_string, client.device_mapping_string, client.diagnose),
        *(client.list_executors, client.list_containers, client.clear_containers),
        *(client.server_info, client.identity, client.list_clients, tokens.list),
        *(cache.stats, cache.get_capacity, cache.set_capacity, cache.clear, cache.entries),
        *(executor.stats, executor.memory_in_use, analyses.clear, analyses.stats),
        *(container.keys, container.describe, container.share, event.is_done, event.sync),
        *(stream.sync, stream.create_sub_stream, stream.sub_stream, late.spec),
    ]
    of_devices = [
        *(client.lookup_device, client.num_device_type, client.device_state, client.get_executor),
        *(client.get_or_create_executor, client.drain_device, client.resume_device),
    ]
    of_graphs = [
        *(executor.get_or_create_primitive, executor.get_primitive, executor.has_primitive),
        *(executor.explain, executor.fusion_analyses),
    ]
    of_names = [container.get, container.get_many, container.delete]
    of_names += [tokens.create, tokens.set_quotas, tokens.revoke]

    async def watch(**options):
        changes = client.watch_devices(**options)
        return await anext(changes)

    calls = [
        (executor.has_primitive, LARGE_GRAPH),  # The rest are behind it.
        *((each,) for each in bare),
        *((each, "gpu:7") for each in of_devices),
        *((each, SMALL_GRAPH) for each in of_graphs),
        *((each, "x") for each in of_names),
        *((stream.download, each) for each in (small, large, late)),
        *views,
        (container.put, "x", np.ones(1 << 19)),
        (container.update, {"x": small}),
        (container.get_or_create, "x", list),
        (analyses.get, 0),
        (analyses.invalidate, 0),
        (event.elapsed_since, event),
        (client.timeline, 0.1),
        (client.evict_client, 10**9),
        (watch,),
    ]
    return [partial(*each) for each in calls]


async def test_the_list_of_methods_is_whole(either):
    kinds = [deviced.Client, deviced.Executor, deviced.Stream, deviced.Event, deviced.Container]
    kinds += [deviced.PrimitiveCache, deviced.FusionAnalyses, type(either.tokens)]
    waiting = {
        method.__qualname__
        for kind in kinds
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if name[0] != "_" and inspect.iscoroutinefunction(inspect.unwrap(method))
    }
    listed = {each.func.__qualname__ for each in await methods_that_wait(either)}
    listed |= {"Container.view", "Container.views"}
    assert waiting - listed == {"Client.close", "Executor.close", "Stream.drain"}  # See below.


async def test_every_wait_ends_at_its_timeout(server, connect, either):
    calls = await methods_that_wait(either)
    executor = await outcome(either.get_executor("cpu:0"))
    array = (stream := executor.create_stream()).upload([1])

    async def queue_without_end():
        while True:
            stream.run("add", array, 1)
            await outcome(stream.drain())

    with server[1]():
        for call in calls:
            for seconds in (MOMENT, 0):
                with pytest.raises(deviced.DeadlineExceeded):
                    await outcome(call(timeout=seconds))
        for call in (*calls, queue_without_end, connect):
            with pytest.raises(deviced.DeadlineExceeded), deviced.timeout(MOMENT):
                await outcome(call())
    assert await outcome(stream.download(array)) == [1]
    assert await outcome(either.list_devices())


async def test_closing_ends_at_its_timeout(server, either):
    executor = await outcome(either.get_or_create_executor("cpu:0", sandbox=True))
    with server[1]():
        for call in (partial(executor.has_primitive, LARGE_GRAPH), executor.close):
            with pytest.raises(deviced.DeadlineExceeded):
                await outcome(call(timeout=0.1))
        await outcome(either.close(timeout=MOMENT))
    with pytest.raises(deviced.FailedPrecondition, match="closed"):
        await outcome(either.list_devices())


class Interrupt(BaseException):
    """A KeyboardInterrupt that went astray would end the whole test run."""


async def interrupted(call):
    def interrupt(*_):
        raise Interrupt

    before = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    try:
        timer.start()
        await outcome(call())
    except Interrupt:
        return True
    finally:
        timer.cancel()
        signal.signal(signal.SIGUSR1, before)


async def cancelled(call):
    task = asyncio.ensure_future(call())
    await asyncio.sleep(MOMENT)
    task.cancel()
    await asyncio.wait([task], timeout=PATIENCE)
    return task.cancelled()


async def test_every_wait_can_be_interrupted(request, server, connect, either):
    calls, blocks = await methods_that_wait(either), either._transport.blocks
    if blocks and not request.config.getoption("--thorough"):  # gRPC looks for signals every 0.2 s.
        calls = [calls[0], *calls[-14:]]
    with server[1]():
        for call in (*calls, connect):
            assert await (interrupted if blocks else cancelled)(call), call
    assert await outcome(either.list_devices())


async def test_a_timeout_bounds_the_storing_of_what_was_loaded(server, either):
    container = (await outcome(either.get_or_create_executor("cpu:0"))).container()
    with contextlib.ExitStack() as silence, pytest.raises(deviced.DeadlineExceeded):
        await outcome(
            container.get_or_create("y", lambda: silence.enter_context(server[1]()) or [1], 1)
        )
    await outcome(either.clear_containers())


async def test_a_loader_that_outlasts_its_timeout_keeps_its_turn(aio_executor):
    container, rivals = aio_executor.container(), []

    async def slowly():
        rivals.append(asyncio.create_task(container.get_or_create("x", lambda: [2, 2])))
        await asyncio.sleep(1.2)
        return [1]

    assert (await container.get_or_create("x", slowly, timeout=1)).shape == (1,)
    assert (await rivals[0]).shape == (1,)


async def test_a_watch_ends_at_its_timeout_or_a_block_s(either):
    for own, of_block in [(0.5, None), (None, MOMENT)]:
        changes = either.watch_devices(timeout=own)
        assert (await anext(changes)).local_name == "CPU:0"
        with pytest.raises(deviced.DeadlineExceeded), deviced.timeout(of_block):
            await anext(changes)
        with pytest.raises(deviced.FailedPrecondition, match="watch has ended"):
            await anext(changes)


async def test_a_timeout_on_work_that_is_held_up(aio_executor):
    stream = aio_executor.create_stream()
    gate = Gate(stream)
    with pytest.raises(deviced.DeadlineExceeded):
        await aio_executor.container().put("x", gate.array, timeout=0.05)
    with pytest.raises(deviced.DeadlineExceeded), deviced.timeout(0.05):
        await stream.sync()
    await gate.open()
    await stream.sync()


@pytest.mark.parametrize("module", [deviced, deviced.aio], ids=["blocking", "asyncio"])
async def test_a_timeout_while_reaching_a_silent_server(module):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        for ca in (None, "sha256:" + "0" * 64):
            with pytest.raises(deviced.DeadlineExceeded), deviced.timeout(0.05):
                await outcome(module.connect(address, token="secret", ca=ca))
        cluster = await outcome(module.connect_cluster({"worker": [address]}, answer_timeout=600))
        named = cluster.lookup_device, cluster.get_or_create_executor, cluster.client
        for call in (cluster.list_devices, cluster.unreachable, *(partial(x, "") for x in named)):
            with pytest.raises(deviced.DeadlineExceeded):
                await outcome(call(timeout=0.05))
        await outcome(cluster.close())


def test_a_timeout_while_a_local_server_starts():
    with pytest.raises(deviced.DeadlineExceeded), deviced.timeout(0), deviced.local_server():
        pass


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "gone"])
def test_waits_yield_to_ctrl_c(short_dir, lane, how):
    code = f"""
        print("ready"); input()
        while {how == signal.SIGKILL} and stream.ok():  # A call made sooner would just fail.
            time.sleep(0.01)
        for wait in (client.list_devices, executor.stats, executor.container().keys):
            try:
                print("waiting"); wait()
            except KeyboardInterrupt:
                print("interrupted")
        os._exit(0)
    """
    with (
        server_process("--listen", short_dir / "s", "--lane", lane) as server,
        started(*script(server.address, code)) as process,
    ):
        server.send_signal(how)
        print(file=process.stdin, flush=True)
        for _ in range(3):
            assert process.stdout.readline() == "waiting\n"
            wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "interrupted\n"


VIEWS_UNDER_ASYNCIO = """
    async def main():
        executor = await (await deviced.aio.connect(address)).get_or_create_executor("cpu:0")
        print("ready"); input(); print("waiting")
        await executor.container().views()
    asyncio.run(main())
"""
A_CLUSTER = """
    cluster = deviced.connect_cluster({"localhost": [address]}, answer_timeout=600, wait=600)
    print("ready"); input(); print("waiting")
    cluster.list_devices()
"""


@pytest.mark.parametrize("code", [VIEWS_UNDER_ASYNCIO, A_CLUSTER], ids=["views", "cluster"])
def test_one_ctrl_c_ends_a_program_that_waits_on_another_thread(short_dir, code):
    program = "import asyncio, sys, deviced; address = sys.argv[1]" + textwrap.dedent(code)
    with (
        server_process("--listen", short_dir / "s") as server,
        started(sys.executable, "-uc", program, server.address) as process,
        stopped(server.pid),
    ):
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "waiting\n"
        time.sleep(0.3)  # An earlier signal would pass without testing anything.
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == -signal.SIGINT
