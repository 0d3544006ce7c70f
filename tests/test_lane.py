"""The same-host lane, its regions, and views."""

import contextlib
import ctypes
import errno
import mmap
import os
import signal
import socket
import struct
from pathlib import Path

import numpy as np
import psutil
import pytest

import deviced
from deviced.session.lane import Lane
from deviced.v1.lane_pb2 import LaneRequest, LaneResponse
from support.processes import is_gone, run, script, server_process, started, wait_until
from support.raw import spec

MIB = 1 << 20


@pytest.fixture(scope="module")
def address():
    with deviced.local_server() as address:
        yield address


@pytest.fixture
def weights(executor):
    return executor.container("weights")


def shared_mappings(pid):
    """Returns the address range of each memfd that the process maps, by inode."""
    rows = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return {
        int(row[4]): range(*(int(each, 16) for each in row[0].split("-")))
        for row in rows
        if "/memfd:deviced" in row
    }


def memfd_behind(array):
    mappings = shared_mappings(os.getpid())
    return next((inode for inode, span in mappings.items() if array.ctypes.data in span), None)


def memfds(address, scope, **request):
    lane = Lane(Path(address.removeprefix("unix:") + ".lane"))
    return [memfd for _, memfd in lane.memfds(LaneRequest(scope=scope, **request), 30)]


def test_a_download_is_the_callers_own_and_its_memory_is_used_again(executor, stream):
    x = stream.upload(np.arange(MIB))
    first, second = stream.download(x), stream.download(x)
    first[:] = -1
    assert memfd_behind(first) != memfd_behind(second)
    assert memfd_behind(first) in shared_mappings(executor.pid)
    reused, part = memfd_behind(second), first[5:]
    del first, second
    third = stream.download(x)
    assert memfd_behind(third) == reused
    assert memfd_behind(stream.download(x)) != memfd_behind(part)
    assert (part == -1).all()
    np.testing.assert_array_equal(third, np.arange(MIB))


def test_an_uploads_region_is_used_again_only_after_its_last_reader(executor, stream):
    before = shared_mappings(executor.pid).keys()
    aliases = [stream.run("reshape", np.full(MIB, n), shape=(-1, 2)) for n in range(5)]
    for _ in range(20):
        stream.upload(np.full(MIB, -1))
        executor.stats()
        stream.sync()
    assert len(shared_mappings(executor.pid).keys() - before) == 6
    assert [int(stream.download(stream.run("min", each))) for each in aliases] == [0, 1, 2, 3, 4]
    aliases.clear()
    wait_until(lambda: not shared_mappings(executor.pid).keys() - before)


def test_keeping_many_downloads_takes_few_descriptors(stream):
    x, before = stream.upload(np.ones(MIB // 4, np.uint8)), psutil.Process().num_fds()
    kept = [stream.download(stream.run("add", x, n)) for n in range(200)]
    assert psutil.Process().num_fds() - before < 70
    assert [int(each[-1]) for each in kept] == list(range(1, 201))


def test_after_a_fork_a_download_is_private_to_each_process(address):
    code = """
        ones = stream.download(stream.run("ones", shape=1 << 20))
        go, went = os.pipe()
        if os.fork() == 0:
            ones[0] = 7
            os.read(go, 1)
            print(ones.sum())
            os._exit(0)
        time.sleep(0.1)
        print(ones[0])
        ones[1] = 9
        del ones
        stream.download(stream.run("zeros", shape=1 << 20))
        os.write(went, b".")
        os.wait()
    """
    assert run(*script(address, code)).stdout.split() == ["1.0", f"{MIB + 6.0}"]


def test_a_lease_ends_with_its_process_though_a_forked_child_lives_on(address, client):
    code = """
        if os.fork() == 0:
            input()
            os._exit(0)
        print(client.id); time.sleep(60)
    """
    with started(*script(address, code)) as parent:
        parent.kill()
        wait_until(
            lambda: int(parent.first_line) not in [each.id for each in client.list_clients()]
        )


def test_a_client_that_dies_while_held_back_is_freed(address, client):
    code = """
        sys.path.insert(0, "tests")
        from support.work import Gate
        Gate(stream)
        print(client.id)
        while True:
            behind = executor.create_stream()
            behind.wait(stream)
            behind.upload(np.ones(20_000))
    """
    with started(*script(address, code), cwd=Path(__file__).parents[1]) as process:
        wait_until(lambda: psutil.Process(process.pid).cpu_percent(0.3) == 0)
    wait_until(lambda: int(process.first_line) not in [each.id for each in client.list_clients()])


def test_a_client_maps_only_its_own_regions_and_container_arrays(address, stream, weights):
    weights.put("w", np.ones(MIB))
    mine = stream.download(stream.upload(np.ones(MIB)))
    code = """
        kept = stream.download(stream.upload(np.ones(1 << 20)))
        view = executor.container("weights").view("w")
        print("mapped"); input()
    """
    with started(*script(address, code)) as other:
        view = weights.view("w")
        in_common = shared_mappings(other.pid).keys() & shared_mappings(os.getpid()).keys()
        assert in_common == {memfd_behind(view)} != {memfd_behind(mine)}


async def test_a_region_cannot_be_resized_overrun_or_used_by_another_lease(address, raw):
    (memfd,) = memfds(address, raw.scope, region={"region": 9, "size_bytes": 8})
    with memfd, mmap.mmap(memfd.fileno(), 8) as memory:
        for size in (0, 4096):
            with pytest.raises(PermissionError):
                os.ftruncate(memfd.fileno(), size)
        memory[:] = struct.pack("<2f", 1, 2)
        await raw.enqueue({"stream": 1, "upload": {"array": 2, "spec": spec(2), "region": 9}})
        await raw.scoped("PutResources", resources={"x": 2})
        memory[:] = bytes(8)  # Others rely on it by now, so this must not reach it.
        await raw.enqueue(frees=[9])
    assert (await raw.read(2)).tolist() == [1, 2]
    memfds(address, raw.scope, region={"region": 10, "size_bytes": 4})[0].close()
    for batch, cause in [
        ({"query": {"read": {"array": 2, "region": 10}}}, "the region only 4"),
        (
            {"commands": [{"stream": 1, "upload": {"array": 3, "spec": spec(2), "region": 10}}]},
            "only 4",
        ),
        ({"query": {"read": {"array": 2, "region": 9}}}, "this lease has no region 9"),
    ]:
        assert cause in await raw.enqueue(**batch).details()
    with pytest.raises(deviced.ResourceExhausted):
        memfds(address, raw.scope, region={"region": 11, "size_bytes": 2**60})
    with pytest.raises(deviced.LeaseExpired):
        memfds(address, raw.scope | {"lease_id": "guess"}, region={"region": 11, "size_bytes": 1})


@pytest.mark.parametrize("sent", [b"\xff\xff\xff\xff", b"\3\0\0\0\xff\xff\xff", bytes(4)])
def test_a_malformed_lane_request_gets_an_error(address, sent):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address.removeprefix("unix:") + ".lane")
        connection.sendall(sent)
        response = LaneResponse.FromString(connection.recv(4096)[4:])
    assert (response.is_last, response.error.code) == (True, 3)


@pytest.mark.parametrize("how", ["turned off", "out of reach"])
def test_without_the_lane_all_but_views_works(how):
    with deviced.local_server(lane=how != "turned off") as address:
        Path(address.removeprefix("unix:") + ".lane").unlink(missing_ok=how == "turned off")
        with deviced.connect(address) as client:
            container = client.get_or_create_executor("cpu:0").container()
            container.put("w", np.ones(MIB))
            assert memfd_behind(np.asarray(container.get("w"))) is None
            with pytest.raises(deviced.FailedPrecondition, match="views need the same-host lane"):
                container.view("w")


async def test_views_show_every_array_and_no_primitive(executor, stream, weights, aio_executor):
    values = {"big": np.arange(MIB * 1.0), "none": np.zeros((0, 3), "i2"), "one": np.array(1j)}
    values |= {f"bias.{n}": np.full(3, n) for n in range(600)}
    primitive = executor.get_or_create_primitive(deviced.Op("negative", values["one"]))
    weights.update({**values, "made": stream.run("arange", stop=MIB), "p": primitive})
    for views in (weights.views(), await aio_executor.container("weights").views()):
        np.testing.assert_equal(views, {**values, "made": np.arange(MIB)})
    assert executor.container("absent").views() == {}
    with pytest.raises(deviced.InvalidArgument, match="is a primitive"):
        weights.view("p")
    with pytest.raises(deviced.NotFound):
        weights.view("absent")


def test_sharing_an_array_disturbs_no_op_that_reads_it(executor, stream, weights):
    wait_until(lambda: executor.memory_in_use() == 0)
    x = stream.run("ones", shape=(700, 700), dtype="int64")
    weights.put("x", x)
    product = stream.run("matmul", x, x)
    view = weights.view("x")
    for _ in range(3):  # These would take the block that the product is reading.
        with executor.create_stream() as other:
            other.run("zeros", shape=x.shape, dtype="int64")
    assert (stream.download(product) == 700).all()
    del product
    assert executor.memory_in_use() == view.nbytes


def test_a_view_cannot_be_written(address, client, executor, weights):
    weights.put("w", np.ones(1024))
    view = weights.view("w")
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True
    (memfd,) = memfds(address, executor._tenancy.scope(), views={"container": "weights"})
    with memfd, open(f"/proc/self/fd/{memfd.fileno()}", "r+b", buffering=0) as reopened:
        for write in (
            reopened.write,
            lambda _: reopened.truncate(0),
            lambda _: mmap.mmap(reopened.fileno(), 8),
        ):
            with pytest.raises(OSError, check=lambda error: error.errno == errno.EPERM):
                write(b"x")
    pages = ctypes.c_void_p(view.ctypes.data), 4096
    assert ctypes.CDLL(None).mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE) == 0
    ctypes.memset(view.ctypes.data, 0, 8)  # Even by force, it reaches only this process's copy.
    assert weights.view("w").all()


@pytest.mark.skipif(psutil.virtual_memory().available < 5 << 30, reason="needs 5 GiB of memory")
def test_16_processes_hold_1_gib_in_all_and_keep_it_after_the_server_dies(short_dir):
    code = """
        views = executor.container("weights").views()
        while True:
            print(sum(int(each[::4096].sum()) for each in views.values()))
            input()
    """
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(server_process("--listen", short_dir / "s"))
        with deviced.connect(server.address) as client:
            executor = client.get_or_create_executor("cpu:0")
            for name in "abcd":
                ones = executor.create_stream().run("ones", shape=256 * MIB, dtype="uint8")
                executor.container("weights").put(name, ones)
            del ones
            readers = [
                stack.enter_context(started(*script(server.address, code))) for _ in range(16)
            ]
            wait_until(lambda: executor.stats().memory_pooled == 0)
            processes = [psutil.Process(each.pid) for each in (*readers, executor, server)]
            total = sum(each.memory_full_info().pss for each in processes)
            assert 1024 * MIB < total < (1024 + 18 * 40) * MIB
            client.clear_containers(["weights"])
        server.kill()
        wait_until(lambda: is_gone(executor.pid))
        for reader in readers:
            print(file=reader.stdin, flush=True)
            assert reader.first_line == reader.stdout.readline().strip() == str(1 << 18)


def test_a_download_that_races_a_fork_is_private_too(address):
    """A hook that is registered before deviced's runs after it, as another thread could."""
    code = """
        if os.fork() == 0:
            late[0][0] = 7
            os._exit(0)
        os.wait()
        print(late[0][0])
    """
    *python, program = script(address, code)
    hook = "lambda: late.append(stream.download(stream.run('ones', shape=1 << 15)))"
    done = run(*python, f"import os; late = []; os.register_at_fork(before={hook})" + program)
    assert done.stdout == "1.0\n", done.stderr


def test_shared_memory_is_not_inherited_and_works_after_the_main_thread(address):
    code = """
        import threading
        def late():
            threading.main_thread().join()
            kept = stream.download(stream.upload(np.ones(1 << 22)))
            print(kept.sum())
            os.system("ls -l /proc/self/fd | grep -c memfd")
        threading.Thread(target=late).start()
    """
    assert run(*script(address, code)).stdout.split() == ["4194304.0", "0"]


def test_a_region_that_comes_too_late_is_freed_and_a_dead_server_loses_state(short_dir):
    with (
        server_process("--listen", short_dir / "s") as server,
        deviced.connect(server.address, reconnect_timeout=0) as client,
    ):
        executor = client.get_or_create_executor("cpu:0")
        stream = executor.create_stream()
        for _ in range(4):
            server.send_signal(signal.SIGSTOP)
            x = stream.upload(np.ones(50_000))
            server.send_signal(signal.SIGCONT)
            assert stream.download(stream.run("sum", x)) == 50_000
        wait_until(lambda: not shared_mappings(executor.pid))
        server.kill()
        server.wait()
        with pytest.raises(deviced.StateLost):
            np.asarray(x)
        with pytest.raises(deviced.Unavailable):
            executor.container().views()
