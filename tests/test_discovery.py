import os
import re
from pathlib import Path

import psutil
import pytest

import deviced
from deviced_server.backends.host.discovery import discover
from support.processes import server_process

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path):
    """Two NUMA nodes of two cores with two threads each, numbered as Linux does, and 10 GiB."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    write({"proc/meminfo": f"MemTotal: {10 << 20} kB"})
    write({"proc/cpuinfo": "model name\t: Test CPU\nflags\t\t: fpu sse2 smep sme avx2 fma"})
    for cpu in range(8):
        home = f"sys/devices/system/cpu/cpu{cpu}"
        write({f"{home}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}"})
        write({f"{home}/node{cpu % 2}/cpulist": ""})
        for index, (kind, level) in enumerate([("Data", 1), ("Instruction", 1), ("Unified", 2)]):
            facts = {"type": kind, "level": level, "size": f"{level}0K", "coherency_line_size": 64}
            write({f"{home}/cache/index{index}/{name}": fact for name, fact in facts.items()})

    def devices(count=1, files=None):
        write(files or {})
        return discover(count, 0, tmp_path, set(range(8))).devices

    return devices


def test_one_device_is_the_whole_machine(machine):
    (device,) = machine()
    assert device.physical_device_desc == "Test CPU, 8 cores"
    assert (device.memory_limit, device.locality.numa_nodes) == (8 * GIB, [0, 1])
    assert device.description.vector_features == ["sse2", "avx2", "fma"]
    assert [(c.level, c.size_bytes) for c in device.description.caches] == [(1, 10240), (2, 20480)]


def test_a_split_follows_nodes_and_cores(machine):
    assert [list(d.locality.numa_nodes) for d in machine(2)] == [[0], [1]]
    assert [list(d.locality.cpus) for d in machine(4)] == [[0, 4], [2, 6], [1, 5], [3, 7]]
    assert {d.memory_limit for d in machine(4)} == {2 * GIB}


@pytest.mark.parametrize("count", [3, 7, 8, 9, 20])
def test_every_cpu_is_used_and_shared_only_when_they_run_out(machine, count):
    cpus = [cpu for device in machine(count) for cpu in device.locality.cpus]
    assert set(cpus) == set(range(8))
    assert len(cpus) == max(count, 8)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/app/memory.max": 5 * GIB,
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/memory.max": "max",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/unseen\n2:cpu,cpuacct:/docker/unseen\n0::/",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 250000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 5 * GIB,
        },
    ],
    ids=["v2, limited by an ancestor", "v1, in a container"],
)
def test_cgroup_limits_bound_cores_and_memory(machine, files):
    (device,) = machine(1, files)
    assert (device.description.core_count, device.memory_limit) == (3, 4 * GIB)


def test_the_real_machine_is_described_as_others_see_it():
    with deviced.local_server() as address, deviced.connect(address) as client:
        (device,) = client.list_devices()
    assert set(device.locality.cpus) == os.sched_getaffinity(0)
    assert 0 < device.memory_limit < psutil.virtual_memory().total
    assert device.description.architecture == os.uname().machine
    assert device.description.vector_features
    assert set(device.description.vector_features) < set(
        re.split(r"\s", Path("/proc/cpuinfo").read_text())
    )


def test_the_servers_affinity_bounds_its_device(short_dir):
    cpu = max(os.sched_getaffinity(0))
    confine = {"preexec_fn": lambda: os.sched_setaffinity(0, {cpu})}
    with (
        server_process("--listen", short_dir / "s", **confine) as server,
        deviced.connect(server.address) as client,
    ):
        device = client.lookup_device("cpu:0")
    assert (device.locality.cpus, device.description.core_count) == ((cpu,), 1)


def test_every_thread_of_an_executor_is_pinned(client):
    for device in client.list_devices():
        threads = psutil.Process(client.get_or_create_executor(device).pid).threads()
        assert {frozenset(os.sched_getaffinity(each.id)) for each in threads} == {
            frozenset(device.locality.cpus)
        }
