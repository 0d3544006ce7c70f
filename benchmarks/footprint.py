"""What an idle server costs, and how soon it starts and recovers."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import deviced
from timing import print_table

IDLE_SECONDS = 10
KILLS = 9


def idle_cost(processes: list[psutil.Process]) -> list[list[str]]:
    def cpu_seconds() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    time.sleep(5)  # The memory pool gives its blocks back meanwhile.
    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    share = (cpu_seconds() - before) / IDLE_SECONDS
    memory = [each.memory_full_info() for each in processes]
    rss, pss = sum(each.rss for each in memory), sum(each.pss for each in memory)
    return [
        ["idle CPU, server and executor", f"{share:.1%} of a core"],
        ["idle memory, server and executor", f"{rss / 1e6:.0f} MB RSS, {pss / 1e6:.0f} MB PSS"],
    ]


def recovery(client: deviced.Client) -> list[list[str]]:
    noticing, reopening = [], []
    for _ in range(KILLS):
        stream = client.get_or_create_executor("cpu:0").create_stream()
        ones = stream.run("ones", shape=(2000, 2000), dtype="int64")
        stream.sync()
        stream.run("matmul", ones, ones)
        killed = time.perf_counter()
        os.kill(stream.parent.pid, signal.SIGKILL)
        with contextlib.suppress(deviced.DeviceLost):
            stream.sync()
        noticing.append(time.perf_counter() - killed)
        assert isinstance(stream.error, deviced.DeviceLost)
        client.get_or_create_executor("cpu:0")
        reopening.append(time.perf_counter() - killed - noticing[-1])
    return [
        [f"SIGKILL to DeviceLost, worst of {KILLS}", f"{max(noticing) * 1e3:.0f} ms"],
        ["opening an executor", f"{statistics.median(reopening) * 1e3:.0f} ms"],
    ]


def command_line(address: str) -> list[list[str]]:
    def median_ms(*command: object) -> str:
        run = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        return f"{statistics.median(timeit.repeat(run, number=1, repeat=9)) * 1e3:.0f} ms"

    devices = Path(sys.executable).with_name("deviced"), "devices", "--address", address
    return [
        ["`deviced devices`", median_ms(*devices)],
        ["Python importing grpc and NumPy", median_ms(sys.executable, "-c", "import grpc, numpy")],
    ]


def main() -> None:
    launched = time.perf_counter()
    with deviced.local_server(log_level="error") as address, deviced.connect(address) as client:
        rows = [["starting a server", f"{(time.perf_counter() - launched) * 1e3:.0f} ms"]]
        executor = client.get_or_create_executor("cpu:0")
        with executor.create_stream() as stream:
            stream.download(stream.run("matmul", *[np.ones((1000, 1000))] * 2))
        rows += idle_cost([psutil.Process(client.server_info().pid), psutil.Process(executor.pid)])
        rows += recovery(client) + command_line(address)
    print_table("Footprint", ["Measure", "Figure"], rows)


if __name__ == "__main__":
    main()
