"""Describes the cards that CUDA shows, in its order. It makes no context on any."""

import contextlib
import uuid
from typing import Any

import pynvml
from cuda.bindings import driver

from deviced.v1 import device_pb2 as pb
from deviced_server.backends import pci
from deviced_server.backends.cuda import nvrtc

# The rest is for contexts, the libraries' scratch and the display.
_MEMORY_SHARE = 0.9
_LINE_BYTES = 128
_TEXT_BYTES = 256


class _Refusal(Exception):
    pass


def discover() -> pb.Finding:
    try:
        _call(driver.cuInit, 0)
        count = _call(driver.cuDeviceGetCount)
    except _Refusal as refusal:
        return pb.Finding(
            problems=[f"CUDA has no card ({refusal}); see nvidia-smi and CUDA_VISIBLE_DEVICES"]
        )
    except RuntimeError:
        return pb.Finding(
            problems=[
                "there is no libcuda.so.1; install NVIDIA's driver, or run Docker with --gpus all"
            ]
        )
    try:
        architectures = nvrtc.architectures()
    except RuntimeError:
        return pb.Finding(problems=["there is no NVRTC; install deviced with its extra `cuda`"])
    finding = pb.Finding()
    for number in range(count):
        try:
            device = _describe(_call(driver.cuDeviceGet, number))
        except _Refusal as refusal:
            finding.problems.append(f"card {number} cannot be described: {refusal}")
            continue
        if device.description.architecture in architectures:
            finding.devices.append(device)
        else:
            finding.problems.append(f"this NVRTC cannot compile for {device.physical_device_desc}")
    return finding


def read_state(device: pb.Device) -> pb.DeviceState:
    """A card may lack any of its sensors, and a container all of NVML."""
    state, optional = pb.DeviceState(), contextlib.suppress(pynvml.NVMLError)
    with optional:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(device.description.identity)
        with optional:
            memory = pynvml.nvmlDeviceGetMemoryInfo(card)
            state.memory_used, state.memory_total = memory.used, memory.total
        with optional:
            state.utilisation = pynvml.nvmlDeviceGetUtilizationRates(card).gpu / 100
        with optional:
            state.temperature_celsius = pynvml.nvmlDeviceGetTemperature(
                card, pynvml.NVML_TEMPERATURE_GPU
            )
        with optional:
            state.power_watts = pynvml.nvmlDeviceGetPowerUsage(card) / 1000
        for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
            state.other_processes.add(pid=each.pid, memory_used=each.usedGpuMemory or 0)
    return state


def _describe(card: Any) -> pb.Device:
    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(driver.cuDeviceGetAttribute, which, card))

    def text(function: Any) -> str:
        return str(_call(function, _TEXT_BYTES, card).partition(b"\0")[0].decode())

    major, minor = (attribute(f"COMPUTE_CAPABILITY_{each}") for each in ("MAJOR", "MINOR"))
    model, count = text(driver.cuDeviceGetName), attribute("MULTIPROCESSOR_COUNT")
    # The second call gives a MIG instance's own UUID, and the first its whole card's.
    whole, own = (
        uuid.UUID(bytes=bytes(_call(f, card).bytes))
        for f in (driver.cuDeviceGetUuid, driver.cuDeviceGetUuid_v2)
    )
    locality = pci.locality(text(driver.cuDeviceGetPCIBusId))
    return pb.Device(
        device_type="GPU",
        memory_limit=int(_call(driver.cuDeviceTotalMem, card) * _MEMORY_SHARE),
        locality=locality,
        physical_device_desc=f"{model}, sm_{major}{minor}, {count} SMs, at {locality.pci_address}",
        description=pb.DeviceDescription(
            model=model,
            architecture=f"sm_{major}{minor}",
            core_count=count,
            caches=[
                pb.DataCache(level=2, size_bytes=attribute("L2_CACHE_SIZE"), line_bytes=_LINE_BYTES)
            ],
            cuda_compute_capability=pb.ComputeCapability(major=major, minor=minor),
            rocm_compute_capability="gfx000",
            clock_hz=1000 * attribute("CLOCK_RATE"),
            # Two transfers in each cycle of a clock that is given in kHz.
            memory_bandwidth=2000
            * attribute("MEMORY_CLOCK_RATE")
            * attribute("GLOBAL_MEMORY_BUS_WIDTH")
            // 8,
            vector_bytes=4 * (64 if (major, minor) <= (8, 0) else 128),
            identity=f"GPU-{own}" if own == whole else f"MIG-{own}",
            driver_version=str(_call(driver.cuDriverGetVersion)),
            max_block_threads=attribute("MAX_THREADS_PER_BLOCK"),
            max_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        ),
    )


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise _Refusal(status.name)
    return results[0] if results else None
