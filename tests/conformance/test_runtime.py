"""Transfers, streams, memory and caches behave alike on every device."""

import ml_dtypes
import numpy as np
import pytest

import deviced
from deviced import Spec
from support.devices import EVERY_ACCELERATOR, open_executor
from support.oracle import assert_same
from support.processes import wait_until
from support.work import Gate


@pytest.fixture(scope="module")
def by_route(lane):
    flags = {"accelerators": EVERY_ACCELERATOR, "lane": lane}
    with deviced.local_server(**flags) as address, deviced.connect(address) as client:
        yield client


@pytest.mark.parametrize("nbytes", [0, 1, 1000, 300_001, (9 << 20) + 3])
def test_any_size_goes_there_and_back_by_either_route(request, by_route, device, nbytes):
    stream = open_executor(request.config, by_route, device).create_stream()
    values = np.random.default_rng(nbytes).integers(0, 256, nbytes, "uint8")
    uploaded = stream.upload(values)
    on_host = by_route.get_or_create_executor("cpu:0").create_stream().copy_from(uploaded)
    for array in (uploaded, on_host, stream.copy_from(on_host)):
        assert_same(np.asarray(array), values)


def test_every_type_is_held(stream):
    for dtype in [*"?bhilBHILefdFD", ml_dtypes.bfloat16]:
        values = np.arange(6).reshape(2, 3).astype(dtype)
        assert np.asarray(stream.upload(values.T).reshape(6)).tobytes() == values.T.tobytes()


def test_streams_wait_for_what_they_read_and_for_events_alone(executor, stream):
    other, free = (
        executor.create_stream(priority="highest"),
        executor.create_stream("free", "lowest"),
    )
    start, gate = stream.record(), Gate(stream)
    held = stream.run("add", gate.array, 1)
    other.wait(end := stream.record())
    later = other.run("add", held, 1)
    assert free.download(free.run("add", np.float32([5]), 1)) == 6
    assert not end.is_done()
    gate.open()
    assert other.download(later) == 3
    assert end.elapsed_since(start) > 0


def test_many_streams_at_once(executor):
    def step(x):
        return x * 3 + 1

    values = np.arange(50_000, dtype="uint32")
    primitive = executor.get_or_create_primitive(deviced.trace(step, values))
    streams = [executor.create_stream() for _ in range(12)]
    arrays = [each.upload(values + n) for n, each in enumerate(streams)]
    for turn in range(20):
        arrays = [streams[(n + turn) % 12].run(primitive, x) for n, x in enumerate(arrays)]
        values = step(values)
    for n, each in enumerate(arrays):
        assert_same(np.asarray(each), values + np.uint32(n * 3**20 % 2**32))


def test_a_stream_has_the_driver_s_own_where_there_is_one(executor, device):
    first, second = executor.create_stream("first"), executor.create_stream()
    handles = {first.platform_handle, second.platform_handle, first.platform_handle}
    assert handles == {None} if device == "cpu:0" else len(handles) == 2 and all(handles)
    assert (first.cuda_compute_capability.major > 0) == (device == "gpu:0")


def test_memory_is_counted_reused_and_refused(executor, stream):
    before, spec = executor.memory_in_use(), Spec(1 << 20, "float32")
    ones = stream.run("full", 1.0, shape=spec.shape, dtype=spec.dtype)
    stream.sync()
    assert executor.memory_in_use() == before + spec.nbytes
    ones.free()
    wait_until(lambda: executor.memory_in_use() == before)
    assert not np.asarray(stream.run("empty", shape=spec.shape, dtype=spec.dtype)).any()
    stream.run("zeros", shape=executor.device.memory_limit + 1, dtype="uint8")
    with pytest.raises(deviced.ResourceExhausted):
        stream.sync()


def test_containers_hold_arrays_and_only_the_host_s_have_views(machine, executor, device):
    container = executor.container("conformance")
    container.put("x", np.arange(3.0))
    assert np.asarray(container.get("x")).tolist() == [0, 1, 2]
    if device == "cpu:0":
        assert container.view("x").tolist() == [0, 1, 2]
    else:
        with pytest.raises(deviced.Unimplemented, match="only the host's arrays have views"):
            container.view("x")
    machine.clear_containers(["conformance"])


def test_explain_measures_each_kernel(executor):
    def dense(x, k):
        return np.maximum(x @ x.T * k, 0)[[0]]

    plan = executor.explain(deviced.trace(dense, Spec((64, 32), "float32"), float))
    assert [each.kind for each in plan.kernels] == ["library", "loop", "library"]
    assert all(each.measured_seconds > 0 for each in plan.kernels)


def test_a_graph_that_compiles_in_a_child(stream):
    def chain(x):
        for _ in range(250):
            x = x * 3 + 1
        return x

    assert_same(np.asarray(stream.run(chain, np.arange(9))), chain(np.arange(9)))


def test_binaries_outlive_their_server(request, device, tmp_path):
    x, statuses = np.arange(5.0), []
    for _ in range(2):
        flags = {"accelerators": EVERY_ACCELERATOR, "state_dir": tmp_path}
        with deviced.local_server(**flags) as address, deviced.connect(address) as client:
            executor = open_executor(request.config, client, device)
            primitive = executor.get_or_create_primitive(deviced.trace(lambda y: (y * x).sum(), x))
            assert np.asarray(executor.create_stream().run(primitive, x)) == 30
            statuses.append(primitive.cache_status)
    assert statuses == ["miss", "disk"]


def test_state(machine, executor, stream, device):
    kept = stream.upload(np.zeros(1000, "uint8"))
    stream.sync()
    state = machine.device_state(device)
    assert state.memory_in_use == executor.memory_in_use() >= kept.nbytes
    assert state.memory_total >= executor.device.memory_limit
    assert state.utilisation is None if device == "opencl:0" else 0 <= state.utilisation <= 1
