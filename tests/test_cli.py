import contextlib
import json
import os
import signal
import subprocess
import sys
import termios

import numpy as np
import pytest

import deviced
from support.processes import BIN, run


@pytest.fixture
def address(own_address):
    return own_address


@pytest.fixture
def cli(address):
    def call(*arguments):
        done = run(BIN / "deviced", *arguments, env={"DEVICED_ADDRESS": address})
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    return call


def test_devices_lookup_and_info(cli, client):
    header, *rows = cli("devices").splitlines()
    assert header.split() == ["NAME", "MEMORY_LIMIT", "PHYSICAL_DEVICE_DESC"]
    assert [row.split()[0] for row in rows] == client.debug_string().split()
    assert cli("--json", "devices", "gpu:*") == []
    assert (
        cli("lookup", "cpu:1", "--json")["incarnation"] == client.lookup_device("cpu:1").incarnation
    )
    assert "vector_features" in cli("lookup", "cpu:1")
    assert cli("info", "--json")["limits"]["max_batch_commands"] == 4096


def test_a_command_that_needs_no_arrays_loads_no_numpy(address):
    done = run(sys.executable, "-X", "importtime", BIN / "deviced", "--address", address, "devices")
    assert (done.returncode, "grpc" in done.stderr, "numpy" in done.stderr) == (0, True, False)


def test_executors(cli, client):
    assert cli("executors") == "no executor is open\n"
    opened = cli("executors", "open", "cpu:1", "--json")
    assert opened["pid"] == client.get_executor("cpu:1").pid
    assert str(opened["pid"]) in cli("executors").split()
    assert cli("executors", "--json", "close", "cpu:1") == []


def test_cache(cli, stream):
    stream.download(stream.run("add", [1.0], 2))
    assert cli("cache", "list").splitlines()[1].endswith("add(float64[1], int)")
    resized = cli("cache", "set-capacity", 5, "--bytes", "2 MiB", "--json")
    assert (resized["size"], resized["capacity"], resized["byte_capacity"]) == (1, 5, 2 << 20)
    assert ["size", "0"] in [line.split() for line in cli("cache", "clear").splitlines()]


def test_containers(cli, executor):
    executor.container("model").put("w", np.ones((32, 8)))
    assert cli("containers").splitlines()[1].split()[1:] == ["model", "1", "2.0", "KiB", "owner"]
    assert cli("containers", "show", "model", "--json")[0]["value"] == "float64[32,8]"
    assert cli("containers", "clear", "model") == "there is no container\n"


def test_clients_whose_names_stay_plain_text(cli, address):
    name = "é\x1b[2J\nfake"
    with deviced.connect(address, name=name) as client:
        assert r"é\x1b[2J\nfake" in cli("clients").splitlines()[1]
        assert [each["name"] for each in cli("clients", "--json")] == [name]
        assert cli("clients", "evict", client.id, "--json") == []


def test_errors_are_one_line(address):
    for arguments, cause in [
        (["lookup", "gpu:0"], "unknown device"),
        (["clients", "evict", "-1"], "no client -1"),
        (["cache", "set-capacity", "-1"], "must not be negative"),
    ]:
        done = run(BIN / "deviced", "--address", address, *arguments)
        assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
        assert cause in done.stderr


def test_with_no_server_it_says_how_to_start_one(short_dir):
    done = run(BIN / "deviced", "devices", env={"TMPDIR": str(short_dir)})
    assert done.returncode == 1
    assert "start one with `deviced-server`" in done.stderr


def test_arrays_go_between_files_and_containers(cli, address, tmp_path):
    values = np.asfortranarray(np.arange(600_000, dtype=">i4").reshape(-1, 3))
    np.save(tmp_path / "in put.npy", values)
    assert "int32[200000,3]" in cli("containers", "put", "model", "w", tmp_path / "in put.npy")
    cli("containers", "get", "model", "w", tmp_path / "out")
    np.testing.assert_array_equal(np.load(tmp_path / "out"), values)
    (tmp_path / "notes").write_text("mine")
    for action, cause in [("get", "File exists"), ("put", "not a .npy file")]:
        done = run(
            BIN / "deviced",
            "--address",
            address,
            "containers",
            action,
            "model",
            "w",
            tmp_path / "notes",
        )
        assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
        assert cause in done.stderr
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_long_transfer_shows_progress_on_a_terminal(address, executor, tmp_path):
    """Stopping the executor is what makes it long."""
    np.save(tmp_path / "w.npy", np.ones(1 << 20))
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [
        BIN / "deviced",
        "--address",
        address,
        "containers",
        "put",
        "m",
        "w",
        tmp_path / "w.npy",
    ]
    os.kill(executor.pid, signal.SIGSTOP)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal) as process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        os.kill(executor.pid, signal.SIGCONT)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"8.00M/8.00M" in shown.read(10_000)
