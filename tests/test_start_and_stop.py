import asyncio
import os
import signal
import socket
import stat
import sys

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import deviced
from support.processes import BIN, is_gone, run, server_process, until
from support.work import Gate

SERVER = BIN / "deviced-server"
TOKEN = {"DEVICED_ADMIN_TOKEN": "secret"}


def assert_refused(done, cause):
    assert done.returncode != 0
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_the_default_is_a_socket_that_only_its_owner_can_reach(short_dir):
    env = {"TMPDIR": str(short_dir)}
    with server_process(env=env, umask=0) as server:
        path = short_dir / f"deviced-{os.getuid()}/server.sock"
        assert server.address == f"unix:{path}"
        assert [
            stat.S_IMODE(each.stat().st_mode) for each in (path.parent, *path.parent.iterdir())
        ] == [0o700, 0o600, 0o600]
        assert psutil.Process(server.pid).net_connections("inet") == []
        assert "device:CPU:0" in run(BIN / "deviced", "devices", env=env).stdout
        server.terminate()
        assert (server.wait(), list(path.parent.iterdir())) == (0, [])


def test_neither_side_trusts_a_default_directory_that_others_can_enter(short_dir):
    (short_dir / f"deviced-{os.getuid()}").mkdir(0o755)
    for command in ([SERVER], [BIN / "deviced", "devices"]):
        assert_refused(run(*command, env={"TMPDIR": str(short_dir)}), "mode 700")


def test_a_taken_socket_is_refused_and_a_stale_one_reclaimed(short_dir):
    address = f"unix:{short_dir}/odd name%41#?é"
    with server_process("--listen", address):
        assert_refused(run(SERVER, "--listen", address), "another server is listening there")
        deviced.connect(address).close()
    with server_process("--listen", address):
        deviced.connect(address).close()


def test_a_file_in_the_sockets_place_is_left_alone(short_dir):
    (notes := short_dir / "notes").write_text("mine")
    assert_refused(run(SERVER, "--listen", notes), "not a socket")
    assert notes.read_text() == "mine"


def test_a_taken_port_is_refused_even_if_its_holder_would_share(short_dir):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        taken = f"localhost:{holder.getsockname()[1]}"
        done = run(SERVER, "--listen", short_dir / "s", "--listen", taken, env=TOKEN)
    assert_refused(done, "Address already in use")
    assert not (short_dir / "s").exists()


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        ("", {"DEVICED_PRIMITIVE_CACHE_CAPACITY": "64k"}, "CACHE_CAPACITY: '64k' is not a whole"),
        ("", {"DEVICED_PRIMITIVE_CACHE_CAPACITY": "-1"}, "CACHE_CAPACITY: -1 is not between"),
        ("--host-memory lots", {}, "--host-memory: 'lots' is not a size"),
        ("--job my-job", {}, "--job: 'my-job' is not"),
        ("--listen 7411", {}, "write unix:PATH or HOST:PORT"),
        ("--listen unix:/no/such/place", {}, "No such file or directory"),
        (f"--listen unix:/{'x' * 200}", {}, "over 102 bytes"),
        ("", {"DEVICED_ADMIN_TOKEN": "two words"}, "ASCII, without spaces"),
        ("--socket-group no-such-group", {}, "there is no group"),
        ("--socket-group 0", {}, "needs the lane, and a --listen"),
        ("--metrics unix:/x", {}, "is not HOST:PORT"),
        ("--drain-seconds soon", {}, "'soon' is not a duration"),
        (f"--tls-cert {__file__}", {}, "go together"),
        (f"--tls-cert {__file__} --tls-key {__file__}", {}, "not a PEM certificate"),
        ("--tls-cert /no/such.pem", {}, "--tls-cert: [Errno 2]"),
    ],
    ids=lambda each: str(each)[:24],
)
def test_a_bad_setting_is_refused_by_name(flags, env, cause):
    assert_refused(run(SERVER, *flags.split(), env=env), cause)


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset(short_dir):
    env = {"DEVICED_JOB": "a", "DEVICED_TASK": " 4 ", "DEVICED_REPLICA": ""}
    with (
        server_process("--job", "b", env=env | {"DEVICED_LISTEN": f"{short_dir}/s"}) as server,
        deviced.connect(server.address) as client,
    ):
        assert client.server_info().task_name == "/job:b/replica:0/task:4"


async def health_of(address):
    async with grpc.aio.insecure_channel(address) as channel:
        response = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)


async def test_sigterm_lets_work_finish_and_takes_no_new_client(short_dir, lane):
    with server_process(
        "--listen", short_dir / "s", "--drain-seconds", 600, "--lane", lane
    ) as server:
        async with deviced.aio.connect(server.address) as client:
            executor = await client.get_or_create_executor("cpu:0")
            stream = executor.create_stream()
            gate = Gate(stream)
            result = asyncio.create_task(stream.download(stream.run("add", gate.array, 1)))
            assert await health_of(server.address) == "SERVING"
            server.terminate()

            async def is_draining():
                return await health_of(server.address) == "NOT_SERVING"

            await until(is_draining)
            with pytest.raises(deviced.Unavailable, match="stopping"):
                await deviced.aio.connect(server.address)
            await asyncio.sleep(1)  # Longer than the server waits for a client with no work.
            await gate.open()
            assert await result == [2]

            assert await asyncio.to_thread(server.wait, 30) == 0
            assert is_gone(executor.pid)
            with pytest.raises(deviced.LeaseExpired, match="the server stopped"):
                await stream.sync()


@pytest.mark.parametrize("how", ["deadline", "second signal"])
def test_draining_does_not_wait_for_ever(short_dir, how):
    seconds = 1 if how == "deadline" else 600
    with (
        server_process("--listen", short_dir / "s", "--drain-seconds", seconds) as server,
        deviced.connect(server.address) as client,
    ):
        stream = client.get_or_create_executor("cpu:0").create_stream()
        Gate(stream)
        stream.parent.stats()
        server.send_signal(signal.SIGINT)
        while "draining" not in server.stderr.readline():
            pass
        if how == "second signal":
            server.send_signal(signal.SIGINT)
        assert server.wait(30) == 0
        assert "Traceback" not in server.stderr.read()


def test_the_server_loads_no_numpy_and_the_client_no_scipy():
    for module, absent in (("deviced_server.main", "numpy"), ("deviced.public", "scipy")):
        done = run(sys.executable, "-c", f"import sys, {module}; print({absent!r} in sys.modules)")
        assert done.stdout == "False\n"
