"""32 clients do checked work among seeded faults, and afterwards nothing is left behind."""

import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import deviced
from support.models import DIVIDING, FATAL, load, parsed, saved
from support.processes import ROOT, wait_until
from support.proxy import Proxy
from support.team import team_server

CLIENTS = 32
MIB = 1 << 20


class Crowd:
    """Half come by the socket, and half by TCP, through the proxy, as two identities."""

    def __init__(self, team, proxy, folder):
        weights = np.arange(12, dtype="float32").reshape(4, 3)
        model = parsed("times (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=weights)
        self._file = saved(model, folder / "model.onnx")
        self._addresses = team.operator.address, proxy.address
        self._tcp_address = team.tcp_address
        self._tokens = [team.operator.tokens.create(each) for each in ("alice", "bob")]
        self._logs = [folder / f"{number}.log" for number in range(CLIENTS)]
        self.processes = {}

    def start(self, number):
        program = ROOT / "tests/support/soak_client.py"
        command = [sys.executable, program, self._addresses[number % 2], self._file, str(number)]
        environment = os.environ | {"DEVICED_TOKEN": self._tokens[number // 16]}
        with self._logs[number].open("a") as log:
            # As nice as the executor's threads, which they would otherwise keep from the cores.
            self.processes[number] = subprocess.Popen(
                ["nice", *command], stdout=log, stderr=log, env=environment
            )

    def kill(self, number):
        self.check()
        with self.processes.pop(number) as process:
            process.kill()

    def crash_a_model(self, number):
        with deviced.connect(self._tcp_address, token=self._tokens[number // 16]) as client:
            executor = client.get_or_create_executor("cpu:0")
            with pytest.raises(deviced.InvalidArgument, match="signal 8"):
                executor.create_stream().run(load(executor, DIVIDING), FATAL)["c"].spec()

    def check(self):
        for number, process in self.processes.items():
            assert process.poll() is None, self._logs[number].read_text()[-3000:]

    def lines(self):
        return [each.read_text().splitlines() for each in self._logs]

    def wait_for_each_to_succeed(self):
        before, give_up = [each.count("ok") for each in self.lines()], time.monotonic() + 200
        while not all(x.count("ok") > n for x, n in zip(self.lines(), before, strict=True)):
            self.check()
            assert time.monotonic() < give_up
            time.sleep(0.2)

    @contextlib.contextmanager
    def working(self):
        try:
            for number in range(CLIENTS):
                self.start(number)
            self.wait_for_each_to_succeed()
            yield
            self.wait_for_each_to_succeed()
        finally:
            while self.processes:
                with self.processes.popitem()[1] as process:
                    process.kill()


def strike(rng, crowd, proxy, operator):
    number, blow = rng.randrange(CLIENTS), rng.choice(BLOWS)
    match blow:
        case "client killed":
            crowd.kill(number)
            crowd.start(number)
        case "client stopped":
            crowd.processes[number].send_signal(signal.SIGSTOP)
            time.sleep(rng.random())
            crowd.processes[number].send_signal(signal.SIGCONT)
        case "executor killed":
            for executor in operator.list_executors():
                os.kill(executor.pid, signal.SIGKILL)
                wait_until(lambda pid=executor.pid: not psutil.pid_exists(pid))
        case "model crashed":
            crowd.crash_a_model(number)
        case "connections cut":
            proxy.bytes_until_cut = rng.randrange(1, 3 * MIB)
        case "cache resized":
            operator.primitive_cache.set_capacity(rng.choice([0, 2, 1024, 1024]))
        case "containers cleared":
            operator.clear_containers(["soak", "alice:soak", "bob:soak"])
    return blow


BLOWS = [
    "model crashed",
    "executor killed",
    *["client killed", "client stopped", "cache resized", "containers cleared"] * 2,
    *["connections cut"] * 3,
]


def footprint(operator):
    """That of the server and its executor, once no other client has anything."""
    wait_until(lambda: len(operator.list_clients()) == 1)
    operator.clear_containers(["soak", "alice:soak", "bob:soak"])
    operator.primitive_cache.clear()
    executor = operator.get_or_create_executor("cpu:0")
    wait_until(lambda: (x := executor.stats()).memory_in_use == x.memory_pooled == x.streams == 0)
    server = psutil.Process(operator.server_info().pid)
    wait_until(lambda: len(server.children(recursive=True)) == 1)
    time.sleep(4)  # The server gives freed memory back every three seconds.
    both = server, psutil.Process(executor.pid)
    return {
        "MiB": np.array([each.memory_info().rss // MIB for each in both]),
        "descriptors": np.array([each.num_fds() for each in both]),
        "threads": np.array([each.num_threads() for each in both]),
    }


@pytest.mark.timeout(1500)
def test_faults_cost_only_the_requests_in_flight(pytestconfig, short_dir, tmp_path, capfd):
    rng, count = random.Random(0), 400 if pytestconfig.getoption("--thorough") else 30
    with team_server(short_dir, metrics="127.0.0.1:0") as team, Proxy(team.tcp_address) as proxy:
        crowd, operator, blows = Crowd(team, proxy, tmp_path), team.operator, collections.Counter()
        lease = operator.id
        with crowd.working():  # The baseline is that of a server that has been as busy.
            pass
        before = footprint(operator)
        with crowd.working():
            for _ in range(count):
                blows[strike(rng, crowd, proxy, operator)] += 1
                time.sleep(rng.random() * 1.4)
            proxy.bytes_until_cut = None
        after = footprint(operator)
        assert operator.id == lease
    outcomes = collections.Counter(line for each in crowd.lines() for line in each)
    with capfd.disabled():
        print("", dict(blows), dict(outcomes), before, after, sep="\n")
    assert (blows.keys(), proxy.cuts > 1) == (set(BLOWS), True)
    assert [x for x in capfd.readouterr().err.splitlines() if "level=error" in x] == []
    assert outcomes["ok"] > 2 * (outcomes.total() - outcomes["ok"])
    # Pools of threads, and the executor's free memory, keep the size of their busiest moment.
    for name, slack in {"descriptors": 0, "threads": 8, "MiB": 48}.items():
        assert (after[name] <= before[name] + slack).all(), name
