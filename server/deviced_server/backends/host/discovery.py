"""Describes the host from /proc and /sys, and splits it into devices."""

import math
import os
import platform
import re
import time
from pathlib import Path

from deviced.v1 import device_pb2 as pb
from deviced_server.backends.host import cgroups

# The rest is headroom for libraries' scratch, the server and the machine's other programs.
_MEMORY_SHARE = 0.8
# Linux does not tell the memory's speed, and measuring it would slow every start.
_BYTES_PER_CYCLE = 8
_CORES_TO_FILL_MEMORY = 12
_DEFAULT_MHZ = 2500
_SAMPLE_SECONDS = 0.2
_VECTOR_FEATURE = re.compile(r"(s?sse|avx|amx|asimd|sve).*|fma|f16c|i8mm|bf16")


def discover(
    count: int, memory: int, root: Path = Path("/"), affinity: set[int] | None = None
) -> pb.Finding:
    """Finds `count` devices. They share `memory`, or with 0, the default."""
    cpu_root = root / "sys/devices/system/cpu"
    cpus = sorted(affinity or os.sched_getaffinity(0), key=lambda cpu: _place(cpu_root, cpu))
    cores = math.ceil(min(len(cpus), cgroups.cpu_quota(root)))
    installed = _bytes(_fields(root / "proc/meminfo")["MemTotal"])
    memory = memory or int(min(installed, cgroups.memory_limit(root)) * _MEMORY_SHARE)

    info = _fields(root / "proc/cpuinfo")
    model = info.get("model name", platform.machine())
    flags = info.get("flags", info.get("Features", "")).split()
    clock_hz = _clock_hz(cpu_root / f"cpu{cpus[0]}", info)
    vector_bytes = 64 if "avx512bw" in flags else 32 if "avx2" in flags else 16
    devices = []
    for index in range(count):
        own_cpus = [cpus[each] for each in _share(len(cpus), index, count)]
        core_count = min(len(_share(cores, index, count)), len(own_cpus))
        devices.append(
            pb.Device(
                device_type="CPU",
                memory_limit=memory // count,
                locality=pb.DeviceLocality(
                    numa_nodes=sorted({_numa_node(cpu_root, cpu) for cpu in own_cpus}),
                    cpus=sorted(own_cpus),
                ),
                physical_device_desc=f"{model}, {core_count} core{'s' * (core_count > 1)}",
                description=pb.DeviceDescription(
                    model=model,
                    architecture=platform.machine(),
                    core_count=core_count,
                    vector_features=filter(_VECTOR_FEATURE.fullmatch, flags),
                    caches=_data_caches(cpu_root / f"cpu{own_cpus[0]}"),
                    rocm_compute_capability="gfx000",
                    clock_hz=clock_hz,
                    memory_bandwidth=clock_hz
                    * _BYTES_PER_CYCLE
                    * min(core_count, _CORES_TO_FILL_MEMORY),
                    vector_bytes=vector_bytes,
                ),
            )
        )
    return pb.Finding(devices=devices)


def read_state(device: pb.Device) -> pb.DeviceState:
    """The memory is the whole machine's, and the utilisation that of the device's CPUs."""
    memory = {name: _bytes(text) for name, text in _fields(Path("/proc/meminfo")).items()}
    before = _ticks(device)
    time.sleep(_SAMPLE_SECONDS)
    idle, total = (now - then for now, then in zip(_ticks(device), before, strict=True))
    return pb.DeviceState(
        memory_used=memory["MemTotal"] - memory["MemAvailable"],
        memory_total=memory["MemTotal"],
        utilisation=1 - idle / total if total else None,
    )


def _ticks(device: pb.Device) -> tuple[int, int]:
    """Returns the time for which its CPUs have been idle, and all their time."""
    names = {f"cpu{each}" for each in device.locality.cpus}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    # User, nice, system, idle, waiting, two for interrupts, and stolen.
    counts = [list(map(int, row[1:9])) for row in rows if row[0] in names]
    return sum(each[3] + each[4] for each in counts), sum(map(sum, counts))


def _bytes(text: str) -> int:
    return int(text.removesuffix("kB")) * 1024


def _share(total: int, index: int, count: int) -> range:
    """Returns one of `count` even shares. Where there is too little, shares overlap."""
    start = total * index // count
    return range(start, max(total * (index + 1) // count, start + 1))


def _place(cpu_root: Path, cpu: int) -> tuple[int, int, int]:
    """Orders CPUs so that a device gets whole nodes and whole cores where it can."""
    siblings = cpu_root / f"cpu{cpu}/topology/thread_siblings_list"
    first_sibling = int(re.split("[,-]", siblings.read_text())[0]) if siblings.exists() else cpu
    return _numa_node(cpu_root, cpu), first_sibling, cpu


def _numa_node(cpu_root: Path, cpu: int) -> int:
    links = (cpu_root / f"cpu{cpu}").glob("node[0-9]*")
    return next((int(link.name.removeprefix("node")) for link in links), 0)


def _clock_hz(cpu: Path, info: dict[str, str]) -> int:
    """A virtual machine has no cpufreq, and an Arm one does not tell its clock at all."""
    if (highest := cpu / "cpufreq/cpuinfo_max_freq").exists():
        return 1000 * int(highest.read_text())
    return int(1e6 * (float(info.get("cpu MHz", 0)) or _DEFAULT_MHZ))


def _data_caches(cpu: Path) -> list[pb.DataCache]:
    # Some Arm systems list their caches without sizes.
    return [
        pb.DataCache(
            level=int(size.with_name("level").read_text()),
            size_bytes=int(size.read_text().strip().removesuffix("K")) * 1024,
            line_bytes=int(size.with_name("coherency_line_size").read_text()),
        )
        for size in sorted(cpu.glob("cache/index*/size"))
        if size.with_name("type").read_text().strip() != "Instruction"
    ]


def _fields(file: Path) -> dict[str, str]:
    pairs = (line.partition(":") for line in file.read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}
