import asyncio
import contextlib
import pickle
import signal
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import deviced
from support.processes import ROOT, is_gone, run, script, server_process, started, wait_until
from support.work import Gate


def test_threads_share_a_client_and_even_a_stream(executor, stream):
    def count_up(start):
        own = stream if start % 2 else executor.create_stream()
        x = own.upload([start])
        for step in range(1500):
            x = own.run("add", x, 1)
            if step % 500 == 0:
                with own.sub_stream() as sub:
                    x = sub.run("positive", x)
        return own.download(x)[0]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(count_up, range(8))) == list(range(1500, 1508))
    finally:
        sys.setswitchinterval(interval)


async def test_any_thread_may_queue_on_an_asyncio_client(aio_executor):
    stream = aio_executor.create_stream()
    total = await asyncio.to_thread(stream.run, "sum", np.ones(1 << 18))
    assert await stream.download(total) == 1 << 18


async def test_each_client_refuses_the_others_idioms(stream, aio_executor):
    awaiting = aio_executor.create_stream()
    assert isinstance(awaiting, deviced.aio.Stream)
    with pytest.raises(TypeError, match=r"await stream\.download"):
        np.asarray(awaiting.upload([1]))
    with pytest.raises(TypeError, match="async with"), awaiting:
        pass
    with pytest.raises(TypeError, match="use `with`"):
        async with stream:
            pass


async def test_cancelling_a_wait_harms_nothing(aio_executor):
    stream = aio_executor.create_stream()
    gate = Gate(stream)
    large = stream.run("broadcast_to", gate.array, shape=1 << 19)
    for array in (gate.array, large):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stream.download(array), 0.05)
        with pytest.raises(deviced.DeadlineExceeded):
            await stream.download(array, timeout=0.05)
    await gate.open()
    assert (await stream.download(large) == 1).all()


def test_closing_is_repeatable_and_wakes_waiters(address):
    client = deviced.connect(address)
    stream = client.get_or_create_executor("cpu:0").create_stream()
    Gate(stream)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(stream.sync)
        client.close()
        client.close()
        for use in (waiting.result, client.list_devices, lambda: stream.upload([1])):
            with pytest.raises(deviced.FailedPrecondition, match="client has been closed"):
                use()
    stream.close()


def test_reprs_say_what_and_where(client, executor):
    stream = executor.create_stream("main")
    primitive = executor.get_or_create_primitive(deviced.Op("add", deviced.Spec(2, "int8"), 1))
    assert repr(client) == f"<Client {client.id} of {client.address}>"
    assert repr(executor) == f"<Executor {executor.id} on CPU:0, pid {executor.pid}>"
    assert repr(stream) == f"<Stream {stream.id} 'main' on CPU:0, ok>"
    assert repr(primitive) == "<Primitive add(int8[2], int) on CPU:0>"
    assert repr(executor.container("w")) == "<Container 'w' on CPU:0>"


def test_errors_and_specs_cross_process_boundaries(client):
    with pytest.raises(deviced.NotFound) as failure:
        client.lookup_device("gpu:0")
    twin, spec = pickle.loads(pickle.dumps((failure.value, deviced.Spec((2, 3), "f4"))))
    assert (type(twin), str(twin), twin.reason) == (
        failure.type,
        str(failure.value),
        "UNKNOWN_DEVICE",
    )
    assert (twin.code.name, spec.nbytes) == ("NOT_FOUND", 24)


def test_connect_waits_for_a_server_only_if_asked(short_dir):
    address = f"unix:{short_dir}/late"
    for wait in (0, 0.1):
        with pytest.raises(deviced.Unavailable, match="start one with `deviced-server`"):
            deviced.connect(address, wait=wait)
    with ThreadPoolExecutor() as pool:
        connecting = pool.submit(deviced.connect, address, wait=30)
        with server_process("--listen", address), connecting.result() as client:
            assert client.num_device_type("CPU") == 1


def test_a_client_carried_across_a_fork_raises_and_spares_the_parent(address):
    done = run(
        *script(
            address,
            """
            x = stream.upload([1])
            if os.fork() == 0:
                for use in (client.list_devices, stream.sync, lambda: stream.run("add", x, 1)):
                    try:
                        use()
                    except deviced.FailedPrecondition as error:
                        print(error.reason)
                del x
                client.close()
                sys.exit()
            print(os.wait()[1], stream.download(x))
            """,
        )
    )
    assert done.stdout.split() == ["FORKED"] * 3 + ["0", "[1]"], done.stderr


@pytest.mark.parametrize("before", ["import deviced", "import deviced; deviced.connect().close()"])
def test_forked_workers_connect_for_themselves(address, before):
    code = """
        import multiprocessing
        def work(n):
            with deviced.connect() as client:
                stream = client.get_or_create_executor("cpu:0").create_stream()
                return int(stream.download(stream.run("square", n)))
        with multiprocessing.get_context("fork").Pool(3) as pool:
            print(pool.map(work, range(6)))
    """
    done = run(
        sys.executable, "-c", before + textwrap.dedent(code), env={"DEVICED_ADDRESS": address}
    )
    assert done.stdout == "[0, 1, 4, 9, 16, 25]\n", done.stderr


def test_ctrl_c_interrupts_a_wait_and_the_client_goes_on(address):
    code = """
        x = stream.upload([1])
        sys.path.insert(0, "tests")
        from support.work import Gate
        try:
            Gate(stream); print("waiting"); stream.sync()
        except KeyboardInterrupt:
            print(stream.download(x))
    """
    with started(*script(address, code), cwd=ROOT) as process:
        process.send_signal(signal.SIGINT)
        assert process.communicate() == ("[1]\n", "")


def test_a_local_server_dies_with_its_owner():
    code = """
        import deviced
        with deviced.local_server() as address:
            print(deviced.connect(address).server_info().pid); input()
    """
    with started(sys.executable, "-uc", textwrap.dedent(code)) as owner:
        pid = int(owner.first_line)
    wait_until(lambda: is_gone(pid))


def test_a_local_server_says_why_it_did_not_start():
    with (
        pytest.raises(deviced.Unavailable, match="--host-devices: 0 is not between 1"),
        deviced.local_server(host_devices=0),
    ):
        pass


def test_types_tell_blocking_calls_from_awaited_ones(tmp_path):
    code = """
        from typing import assert_type
        import deviced, deviced.aio

        def blocking() -> None:
            with deviced.connect() as client:
                stream = client.get_or_create_executor("cpu:0").create_stream()
                with stream.sub_stream() as sub:
                    assert_type(sub, deviced.Stream)
                    assert_type(sub.record().is_done(), bool)
                    assert_type(sub.run("top_k", [1], k=1), tuple[deviced.Array, deviced.Array])
                stream.sync(timeout="soon")  # type: ignore[call-overload]

        async def awaited() -> None:
            async with deviced.aio.connect() as client:
                stream = (await client.get_or_create_executor("cpu:0")).create_stream()
                async with stream.sub_stream() as sub:
                    assert_type(sub, deviced.aio.Stream)
                    assert_type(await sub.record().is_done(), bool)
                stream.sync()  # type: ignore[unused-coroutine]
    """
    (tmp_path / "user.py").write_text(textwrap.dedent(code))
    done = run(sys.executable, "-m", "mypy", "--strict", "user.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("size", [1 << 15, 1 << 18, 1 << 20])
def test_polling_with_a_timeout_holds_up_nothing(executor, stream, size):
    results = [stream.run("broadcast_to", Gate(stream).array, shape=size) for _ in range(2)]
    for attempt in range(600):
        with pytest.raises(deviced.DeadlineExceeded, match="still not done"):
            stream.download(results[attempt % 2], timeout=0)
    for _ in range(70_000):
        with contextlib.suppress(TimeoutError):
            stream.sync(timeout=0)
    other = executor.create_stream()
    assert other.download(other.run("add", 1, 1)) == 2


def test_a_timeout_may_be_endless_but_not_nan(executor, stream):
    for array in (stream.upload([1]), stream.upload(np.ones(1 << 19))):
        assert stream.download(array, timeout=float("inf")).all()
        with pytest.raises(deviced.InvalidArgument, match="NaN"):
            stream.download(array, timeout=float("nan"))
    assert executor.container().get_or_create("slow", lambda: time.sleep(0.4) or [1], 0.3).size == 1


async def test_closing_an_asyncio_client_fails_its_other_tasks_and_cancels_none(
    aio_client, aio_executor
):
    stream = aio_executor.create_stream()
    large = stream.run("broadcast_to", Gate(stream).array, shape=1 << 20)
    waits = stream.download(large), aio_executor.container().put("x", large), stream.sync()
    waiting = asyncio.gather(*waits, return_exceptions=True)
    await aio_executor.stats()
    await aio_client.close()
    assert [type(each) for each in await waiting] == [deviced.FailedPrecondition] * 3


def test_the_client_survives_ctrl_c_at_any_moment(address):
    code = """
        import random, signal
        sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a __del__.
        armed = False
        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        x, rng, interrupts = stream.upload([1.0, 2.0]), random.Random(0), 0
        for n in range(3000):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 4e-4))
                stream.download(stream.run("multiply", x, float(n)))
                armed = False
            except KeyboardInterrupt:
                armed = False
                interrupts += 1
            assert stream.download(stream.run("add", x, float(n)), timeout=20)[0] == n + 1
        print(interrupts > 500)
    """
    done = run(*script(address, code))
    assert done.stdout == "True\n", done.stderr
