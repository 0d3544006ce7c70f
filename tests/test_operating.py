"""Draining a device, and seeing what a server does."""

import concurrent.futures
import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import termios
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import deviced
from support.processes import BIN, is_gone, run, server_process, wait_until
from support.work import Gate

HOSTILE = '\x1b[2J"\nlevel=error 名'


def cli(team, *arguments, **options):
    done = run(BIN / "deviced", *arguments, "--address", team.operator.address, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


def test_draining_lets_work_end_and_keeps_the_device_closed(team):
    executor = team.executor_of("alice")
    gate, pid = Gate(stream := executor.create_stream()), executor.pid
    executor.stats()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        draining = pool.submit(team.operator.drain_device, "cpu:0", deadline=100)
        wait_until(lambda: not team.operator.lookup_device("cpu:0").healthy)
        with pytest.raises(deviced.Unavailable, match="drained"), executor.create_stream() as late:
            late.download(late.upload([1]))
        gate.open()
        assert stream.download(stream.run("add", gate.array, 1)) == [2]
        assert (draining.result(), is_gone(pid)) == (True, True)
    wait_until(lambda: not stream.ok())
    with pytest.raises(deviced.Unavailable, match="drained"):
        executor.create_stream()
    assert cli(team, "resume", "cpu:0", "--json")["healthy"]

    Gate(stream := executor.create_stream())
    executor.stats()
    assert not cli(team, "drain", "cpu:0", "--deadline", "200ms", "--json")["in_time"]
    with pytest.raises(deviced.DeviceLost, match="was drained"):
        stream.sync()


def test_a_drain_that_was_called_off_closes_nothing(team):
    executor, operator = team.executor_of("alice"), team.operator
    gate = Gate(stream := executor.create_stream())
    executor.stats()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        hasty = pool.submit(operator.drain_device, "cpu:0", deadline=2)
        wait_until(lambda: not operator.lookup_device("cpu:0").healthy)
        operator.resume_device("cpu:0")
        patient = pool.submit(operator.drain_device, "cpu:0", deadline=100)
        assert isinstance(hasty.exception(), deviced.Cancelled)
        gate.open()
        assert (stream.download(gate.array), patient.result()) == ([1], True)


def test_metrics_count_what_happened(team):
    def scraped():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{team.operator.server_info().metrics_address}/metrics") as page:
            families = text_string_to_metric_families(text := page.read().decode())
        assert "level=error" not in text
        return [sample for family in families for sample in family.samples]

    def total(name, **labels):
        return sum(
            x.value
            for x in samples
            if x.name == f"deviced_{name}" and labels.items() <= x.labels.items()
        )

    team.member("alice")
    client = deviced.connect(team.tcp_address, token=team.tokens["alice"], name=HOSTILE)
    with client, client.get_or_create_executor("cpu:0").create_stream(HOSTILE) as stream:
        kept = stream.run("ones", shape=1 << 20, dtype="uint8")
        stream.sync()
        with pytest.raises(deviced.Unauthenticated):
            deviced.connect(team.tcp_address, token="wrong")
        with pytest.raises(deviced.NotFound):
            client.lookup_device("gpu:9")
        samples = scraped()
    assert (
        total("identity_memory_bytes", identity="alice")
        == total("executor_memory_bytes")
        == kept.nbytes
    )
    assert (total("clients", identity="alice"), total("executor_commands_total")) == (2, 2)
    assert total("identity_busy_seconds_total", identity="alice") > 0
    assert total("call_seconds_count", method="LookupDevice", status="NOT_FOUND") == 1
    assert total("call_seconds_count", status="UNAUTHENTICATED") == total("cache_builds_total") == 1
    os.kill(team.operator.get_executor("cpu:0").pid, signal.SIGKILL)
    wait_until(lambda: not team.operator.list_executors())
    samples = scraped()
    assert (total("executors_lost_total"), total("device_healthy")) == (1, 0)


@pytest.mark.parametrize("style", ["text", "json"])
def test_logs_have_one_line_a_record_and_no_secrets(short_dir, style):
    flags = (
        "--listen",
        short_dir / "s",
        "--listen",
        "127.0.0.1:0",
        "--state-dir",
        short_dir / "state",
    )
    flags += "--log-format", style, "--log-level", "debug"
    with server_process(*flags, env={"DEVICED_ADMIN_TOKEN": "admin-secret"}) as server:
        with deviced.connect(server.address) as operator:
            token = operator.tokens.create("alice")
            client = deviced.connect(operator.server_info().addresses[1], token=token, name=HOSTILE)
            client.get_or_create_executor("cpu:0")
            operator.evict_client(client.id)
        server.terminate()
        log = server.stderr.read()
    assert not any(
        each in log for each in (token, "admin-secret", client._session.lease_id, "\x1b")
    )
    assert log.count(json.dumps(HOSTILE)) == 2
    if style == "json":
        (evicted,) = [
            x for x in map(json.loads, log.splitlines()) if "evicted" in x.get("cause", "")
        ]
        assert (evicted["identity"], evicted["name"], evicted["level"]) == (
            "alice",
            HOSTILE,
            "info",
        )
    else:
        assert all(line.startswith("time=") for line in log.splitlines())


def test_a_timeline_has_each_command_and_only_an_admin_s_has_everyone_s(team, tmp_path):
    def names(trace):
        return {each["name"] for each in trace["traceEvents"] if each["ph"] == "X"}

    alice, bob = (team.executor_of(x).create_stream(HOSTILE) for x in ("alice", "bob"))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        recordings = [
            pool.submit(cli, team, "timeline", "--seconds", "1s", cwd=tmp_path),
            pool.submit(team.member("alice").timeline, 1),
        ]
        while not all(each.done() for each in recordings):
            alice.download(alice.run("sum", alice.run("ones", shape=1 << 20)))
            bob.download(bob.run("add", [1], 1))
    assert "spans" in recordings[0].result()
    assert names(recordings[1].result()) == {"ones", "sum"}
    trace = json.loads((tmp_path / "timeline.json").read_text())
    assert names(trace) == {"ones", "sum", "upload", "add"}
    titles = [each["args"]["name"] for each in trace["traceEvents"] if each["ph"] == "M"]
    assert (titles.count(HOSTILE), sum("alice's (alice)" in each for each in titles)) == (2, 1)
    for thread in (1, 2):
        spans = [x for x in trace["traceEvents"] if x["ph"] == "X" and x["tid"] == thread]
        starts, lengths = np.array([(each["ts"], each["dur"]) for each in spans]).T
        assert (starts[1:] >= (starts + lengths)[:-1] - 0.01).all()


def test_top_in_a_terminal_and_in_a_pipe(team):
    client = deviced.connect(team.operator.address, name=HOSTILE)
    with client.get_or_create_executor("cpu:0").create_stream() as stream:
        kept = stream.run("ones", shape=64 << 20, dtype="uint8")
    (row,) = cli(team, "top", "--interval", "0.1", "--json")["devices"]
    assert (row["device"], row["memory"], row["use"]) == ("CPU:0", kept.nbytes, "[|||         ]")
    assert "\x1b" not in cli(team, "top", "--interval", "0.1")

    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    command = [BIN / "deviced", "top", "--interval", "0.1", "--address", client.address]
    with (
        subprocess.Popen(command, stdout=theirs, stderr=theirs) as top,
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        while shown.count(b"\x1b[J") < 2:
            shown += screen.read(4096)
        top.send_signal(signal.SIGINT)
        while b"\x1b[?1049l" not in shown:
            shown += screen.read(4096)
        top.wait()  # While it still has its terminal.
    assert (top.returncode, b"64.0 MiB" in shown, b"\x1b[2J" in shown) == (0, True, False)
    assert f"pid {os.getpid()}".encode() in shown


def test_the_token_commands(team):
    assert cli(team, "token") == "there is no token\n"
    created = cli(team, "token", "create", "ci", "--role", "view", "--json")
    assert created["DEVICED_ADDRESS"] == team.tcp_address
    (listed,) = cli(team, "token", "set", "ci", "--memory", "8GiB", "--json")
    assert (listed["role"], listed["memory_bytes"], listed["leases"]) == ("view", 8 << 30, 1024)
    assert "8.0 GiB" in cli(team, "token", "list")
    cli(team, "token", "revoke", "ci")
    assert "revoked" in run(BIN / "deviced", "devices", env=created).stderr
