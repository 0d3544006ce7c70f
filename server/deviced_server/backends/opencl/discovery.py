"""Describes the devices of every OpenCL platform."""

from collections.abc import Iterator

import pyopencl as cl

from deviced.v1 import device_pb2 as pb
from deviced_server.backends import pci
from deviced_server.fusion.clike.source import THREADS

_MEMORY_SHARE = 0.8
# OpenCL tells neither a card's bandwidth nor its width, so these are estimates for a compute unit.
_BYTES_PER_CYCLE = 8
_CARD_VECTOR_BYTES = 256
_DEFAULT_MHZ = 1000
_ADVICE = "install your card's OpenCL driver, or for the CPU, the package pocl-opencl-icd"


def devices(problems: list[str]) -> Iterator[tuple[str, cl.Device]]:
    """Yields each with its identity. One platform's failure spares the others."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as cause:
        problems.append(f"no OpenCL platform was found ({cause}); {_ADVICE}")
        return
    for platform in platforms:
        try:
            for number, device in enumerate(platform.get_devices()):
                yield f"{platform.name}/{number}/{device.name}", device
        except cl.Error as cause:
            problems.append(f"{platform.name} lists no device: {cause}")


def discover() -> pb.Finding:
    problems: list[str] = []
    usable = {}
    for identity, device in devices(problems):
        if device.available and device.compiler_available and device.max_work_group_size >= THREADS:
            usable[identity] = _describe(identity, device)
        else:
            problems.append(
                f"{device.name} is unavailable, or lacks a compiler or groups of {THREADS}"
            )
    if not usable and not problems:
        problems.append(f"no OpenCL platform has a device; {_ADVICE}")
    return pb.Finding(devices=usable.values(), problems=problems)


def read_state(device: pb.Device) -> pb.DeviceState:
    """OpenCL has no sensors."""
    found = dict(devices([])).get(device.description.identity)
    return pb.DeviceState(memory_total=found and found.global_mem_size)


def _describe(identity: str, device: cl.Device) -> pb.Device:
    clock_hz, units = 10**6 * (device.max_clock_frequency or _DEFAULT_MHZ), device.max_compute_units
    is_cpu = device.type & cl.device_type.CPU
    model, address = device.name.strip(), _pci_address(device)
    return pb.Device(
        device_type="OPENCL",
        memory_limit=int(device.global_mem_size * _MEMORY_SHARE),
        locality=pci.locality(address) if address else None,
        physical_device_desc=f"{model}, {units} compute units, {device.platform.name}",
        description=pb.DeviceDescription(
            model=model,
            architecture=device.opencl_c_version.strip(),
            core_count=units,
            caches=[
                pb.DataCache(
                    level=2,
                    size_bytes=device.global_mem_cache_size,
                    line_bytes=device.global_mem_cacheline_size,
                )
            ],
            rocm_compute_capability="gfx000",
            clock_hz=clock_hz,
            memory_bandwidth=clock_hz * _BYTES_PER_CYCLE * units,
            vector_bytes=4 * device.native_vector_width_float if is_cpu else _CARD_VECTOR_BYTES,
            identity=identity,
            driver_version=f"{device.platform.version} {device.driver_version}",
            lacks=["complex", "fft", "sort"]
            + ["float64"] * ("cl_khr_fp64" not in device.extensions),
            max_block_threads=device.max_work_group_size,
            max_shared_bytes=device.local_mem_size,
        ),
    )


def _pci_address(device: cl.Device) -> str:
    """Only NVIDIA's is needed, to know the cards that CUDA serves."""
    if "cl_nv_device_attribute_query" not in device.extensions:
        return ""
    slot = device.pci_slot_id_nv
    return f"{device.pci_domain_id_nv:x}:{device.pci_bus_id_nv:02x}:{slot >> 3:02x}.{slot & 7}"
