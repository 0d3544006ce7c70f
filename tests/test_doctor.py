"""Missing and broken drivers, `deviced doctor`, and the devices' health."""

import json
import os
import signal

import pytest

import deviced
from deviced.v1.device_pb2 import Device, Finding
from deviced_server.backends.accelerator.driver import AcceleratorDriver
from deviced_server.backends.pci import locality
from deviced_server.discovery import leave_out_served
from deviced_server.executor.compiler import compile_graph
from support.devices import open_executor
from support.processes import BIN, run, server_process


@pytest.mark.parametrize(
    ("module", "told"),
    [
        ("import os; os.abort()", "the probe was ended by signal 6"),
        (
            "print('chatter'); raise OSError('libOpenCL.so.1 is cut short')",
            "OSError: libOpenCL.so.1 is cut short",
        ),
    ],
)
def test_a_broken_driver_costs_only_its_devices(short_dir, module, told):
    (short_dir / "pyopencl.py").write_text(module)
    flags = "--listen", f"unix:{short_dir}/s", "--accelerators", "opencl"
    with server_process(
        *flags, env={"PYTHONPATH": str(short_dir), "PYTHONUNBUFFERED": ""}
    ) as server:
        report = run(BIN / "deviced", "--address", server.address, "doctor").stdout
    assert "host: 1 found\n  CPU:0" in report
    assert "cuda: none found\n  --accelerators leaves it out" in report
    assert told in report.partition("opencl: none found")[2]


def test_without_a_server_the_doctor_looks_for_itself(short_dir):
    hidden = {
        "OCL_ICD_VENDORS": str(short_dir),
        "CUDA_VISIBLE_DEVICES": "",
        "TMPDIR": str(short_dir),
    }
    done = run(
        BIN / "deviced", "doctor", "--json", env=hidden | {"DEVICED_ACCELERATORS": "cuda,opencl"}
    )
    host, cuda, opencl = json.loads(done.stdout)
    assert "No server is running" in done.stderr
    assert [len(each["devices"]) for each in (host, cuda, opencl)] == [1, 0, 0]
    assert "pocl-opencl-icd" in opencl["problems"][0]
    assert any(each in cuda["problems"][0] for each in ("extra `cuda`", "driver", "CUDA_VISIBLE"))


def test_a_card_that_cuda_serves_is_not_listed_twice(tmp_path):
    (node := tmp_path / "sys/bus/pci/devices/0000:3b:00.0").mkdir(parents=True)
    (node / "numa_node").write_text("1\n")
    as_cuda, as_opencl, other = (
        locality(x, tmp_path) for x in ("00000000:3B:00.0", "0:3b:00.0", "0:af:00.0")
    )
    assert (as_cuda.pci_address, as_cuda.numa_nodes, other.numa_nodes) == ("0000:3b:00.0", [1], [])
    opencl = Finding(devices=[Device(locality=as_opencl), Device(locality=other), Device()])
    leave_out_served(opencl, {as_cuda.pci_address})
    assert [each.locality.pci_address for each in opencl.devices] == ["0000:af:00.0", ""]


def test_a_device_without_float64_says_so(request, machine):
    """PoCL has it, so this compiles for a description from which it has been struck."""
    real = open_executor(request.config, machine, "opencl:0").device.description
    from deviced_server.backends.opencl.platform import OpenClPlatform

    names = "identity core_count clock_hz memory_bandwidth vector_bytes max_block_threads"
    device = Device(name="OPENCL:0", description={x: getattr(real, x) for x in names.split()})
    device.description.lacks.append("float64")
    graph = deviced.trace(lambda x: x.mean(), deviced.Spec(5, "int32")).proto.graph
    with pytest.raises(deviced.Unimplemented, match="OPENCL:0 lacks float64"):
        compile_graph(
            graph, device, AcceleratorDriver(OpenClPlatform(device.description), device), False
        )


def test_a_watcher_sees_a_death_a_recovery_and_a_close(own_address):
    with deviced.connect(own_address) as client, client.watch_devices("cpu:1") as changes:
        first = next(changes)
        os.kill(client.get_or_create_executor("cpu:1").pid, signal.SIGKILL)
        dead = next(changes)
        assert (first.healthy, dead.healthy) == (True, False)
        assert "signal 9" in dead.fault
        assert "unhealthy: " in run(BIN / "deviced", "--address", own_address, "doctor").stdout
        executor = client.get_or_create_executor("cpu:1")
        recovered = next(changes)
        for unwatched in (("cpu:0", False), ("cpu:1", True)):
            client.get_or_create_executor(unwatched[0], sandbox=unwatched[1]).close()
        executor.close()
        closed = next(changes)
    assert (recovered.healthy, closed.healthy) == (True, True)
    assert first.incarnation != dead.incarnation == recovered.incarnation != closed.incarnation


async def test_watching_and_state_under_asyncio(aio_client):
    async with aio_client.watch_devices() as changes:
        assert [(await anext(changes)).local_name for _ in range(2)] == ["CPU:0", "CPU:1"]
    state = await aio_client.device_state("cpu:0")
    assert 0 < state.memory_used < state.memory_total
    assert (state.temperature_celsius, state.other_processes) == (None, ())
