"""Users' own kernels, and the sandbox that contains their faults."""

import threading

import numpy as np
import pytest

import deviced
from deviced import InOut, Out, Spec
from support import kernels
from support.devices import EVERY_ACCELERATOR, open_executor
from support.oracle import assert_same
from support.processes import is_gone, wait_until

pytestmark = pytest.mark.accelerators

X = np.arange(100, dtype="float32")
ONE = {"grid": 1, "block": 1}


@pytest.fixture
def sandbox(request, machine, device):
    return open_executor(request.config, machine, device, sandbox=True)


@pytest.fixture
def stream(sandbox):
    return sandbox.create_stream()


def build(sandbox, *arguments, **defines):
    kernel = kernels.kernel(sandbox.device.device_type, *arguments, **defines)
    return sandbox.get_or_create_primitive(kernel)


def test_a_kernel_runs_in_order_with_ops(sandbox, stream):
    scale = build(sandbox, "scale", BONUS=0.5)
    doubled = stream.run("add", X, X)
    scaled = stream.launch(scale, doubled, np.float32(2), 90, Out(doubled), grid=(2,), block=(64,))
    again = stream.launch(scale, scaled, 1, 100, Out(Spec(100, "float32")), grid=4, block=32)
    assert_same(np.asarray(again), np.where(X < 90, X * 4 + 100.5, 0) + 100.5)
    assert build(sandbox, "scale", BONUS=0.5).cache_status == "hit"
    assert [each.kind for each in scale.parameters] == ["read", "value", "value", "write"]


def test_arrays_stay_immutable_and_results_start_clean(sandbox, stream):
    accumulate, given = build(sandbox, "accumulate"), stream.upload(np.full((2, 4), 5, "int32"))
    pair = np.array((10, 20.0), [("whole", "i4"), ("part", "f4")])[()]
    for _ in range(2):
        arguments = InOut(given), given, Out(given), pair
        total, places = stream.launch(accumulate, *arguments, grid=(2, 2), block=2)
        assert_same(np.asarray(total), np.full((2, 4), 40, "int32"))
        assert_same(np.asarray(places), np.arange(8, dtype="int32").reshape(2, 4))
    assert (np.asarray(given) == 5).all()


def test_dynamic_shared_memory(sandbox, stream):
    x, most = np.arange(128, dtype="int32"), sandbox.device.description.max_shared_bytes
    for nbytes in (256, min(most, 64 << 10)):
        result = stream.launch(
            build(sandbox, "reverse"), x, Out(x), grid=2, block=64, shared_bytes=nbytes
        )
        assert_same(np.asarray(result), x.reshape(2, 64)[:, ::-1].ravel())


def test_what_a_kernel_prints_reaches_its_caller(sandbox, stream, capsys):
    greet = build(sandbox, "greet")
    for times, check in [
        (2, lambda text: text == "hello 0\nhello 1\n"),
        (5000, lambda text: text == "".join(f"hello {n}\n" for n in range(5000))),
        (20_000, lambda text: len(text) < 66_000 and text.endswith("dropped]\n")),
        (1, lambda text: text == "hello 0\n"),
    ]:
        assert stream.launch(greet, times, **ONE) == ()
        stream.sync()
        assert check(capsys.readouterr().out)


def test_a_compile_error_has_the_log_and_the_line(sandbox):
    source = "\ufeff// One.\r\nKERNEL broken(GLOBAL int* x) {\r\n  x[0] = undeclared;\r\n}"
    with pytest.raises(
        deviced.InvalidArgument, match=r"kernel\.c[lu][:(]3\b.*undeclared"
    ) as raised:
        build(sandbox, "broken", source)
    assert raised.value.reason == "COMPILE_FAILED"
    with pytest.raises(deviced.InvalidArgument, match="absent"):
        build(sandbox, "absent")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, 2, 9), {}, "takes 4 arguments, and is given 3"),
        ((X.astype(float), 2, 9, Out(X)), {}, r"0 points to float32, and is given float64\[100\]"),
        ((1.0, 2, 9, Out(X)), {}, "0 takes an array"),
        ((Out(X), 2, 9, Out(X)), {}, "0 points to const"),
        ((X, X, 9, Out(X)), {}, "1 takes a value"),
        ((X, b"12", 9, Out(X)), {}, "1 takes 4 bytes"),
        ((X, 2, 9.5, Out(X)), {}, "2 takes int32, and is given 9.5"),
        ((X, 2, 2**31, Out(X)), {}, "2 takes int32"),
        ((X, 2, 9, Out(X)), {"grid": 0}, "a grid has one to three sizes"),
        ((X, 2, 9, Out(X)), {"grid": 1.5}, "integers"),
        ((X, 2, 9, Out(X)), {"block": (1024, 1024)}, "threads in a block"),
        ((X, 2, 9, Out(X)), {"shared_bytes": 1 << 30}, "shared memory"),
        ((X, 2, 9, Out(X)), {"timeout": 0}, "a timeout is over 0 .* not 0$"),
    ],
)
def test_a_wrong_launch_raises_at_the_call(sandbox, stream, arguments, options, message):
    with pytest.raises(deviced.InvalidArgument, match=message):
        stream.launch(build(sandbox, "scale"), *arguments, **ONE | options)
    stream.sync()


def test_typedefs_and_structs_are_checked_too(sandbox, stream):
    source = """
        typedef T real;
        typedef struct { int a, b, c; } Triple;
        KERNEL fill(GLOBAL real* x, real value, Triple triple, GLOBAL void* any) { x[0] = value; }
    """
    fill, triple = build(sandbox, "fill", source, T="float"), bytes(12)
    assert np.asarray(stream.launch(fill, Out(X), np.float64(2), triple, X, **ONE))[0] == 2
    with pytest.raises(deviced.InvalidArgument, match="points to float32"):
        stream.launch(fill, Out(X.astype(float)), 2, triple, X, **ONE)
    with pytest.raises(deviced.InvalidArgument, match="takes 12 bytes, and is given 4"):
        stream.launch(fill, Out(X), 2, bytes(4), X, **ONE)


def test_too_much_shared_memory_in_all_fails_only_its_launch(sandbox, stream):
    source = """
        KERNEL both(GLOBAL int* x SHARED_PARAMETER) {
          SHARED_DECLARATION;
          STATIC volatile int own[1024];
          own[MEMBER] = shared[MEMBER] = 7;
          x[0] = own[0] + shared[0];
        }
    """
    is_cuda = sandbox.device.device_type == "GPU"
    both = build(sandbox, "both", source, STATIC="__shared__" if is_cuda else "__local")
    out, most = Out(Spec(1, "int32")), sandbox.device.description.max_shared_bytes
    with pytest.raises(deviced.InvalidArgument, match=r"shared memory|CUDA refused"):
        np.asarray(sandbox.create_stream().launch(both, out, **ONE, shared_bytes=most))
    assert np.asarray(stream.launch(both, out, **ONE, shared_bytes=most - 8192))[0] == 14
    if not is_cuda:
        with pytest.raises(deviced.InvalidArgument, match="give shared_bytes"):
            stream.launch(both, out, **ONE)


def test_a_timeout_does_not_count_the_wait_behind_other_work(sandbox, stream):
    scale, slow = build(sandbox, "scale"), sandbox.create_stream()
    big = slow.upload(np.ones((1600, 1600), "float32"))
    stream.download(stream.launch(scale, X, 1, 100, Out(X), grid=100, block=1))
    product = slow.run("matmul", big, big)
    wait_until(lambda: sandbox.stats().memory_in_use >= 2 * big.nbytes)
    result = stream.launch(scale, X, 1, 100, Out(X), grid=100, block=1, timeout=1)
    assert (np.asarray(result)[1], np.asarray(product)[0, 0]) == (101, 1600)


def test_the_server_checks_a_launch_too(sandbox, stream):
    scale = build(sandbox, "scale")
    scale.parameters = tuple(each._replace(dtype=None) for each in scale.parameters)
    stream.launch(scale, X.astype(float), np.float32(2), np.int32(9), Out(X), **ONE)
    with pytest.raises(deviced.InvalidArgument, match="points to float32"):
        stream.sync()


def test_only_an_accelerator_s_sandbox_builds_kernels(machine, executor, sandbox):
    assert (sandbox.sandbox, executor.sandbox) == (True, False)
    assert sandbox.pid != executor.pid
    with pytest.raises(deviced.FailedPrecondition, match="sandbox=True"):
        build(executor, "scale")
    with pytest.raises(deviced.Unimplemented, match="the host runs no source kernels"):
        machine.get_or_create_executor("cpu:0").get_or_create_primitive(
            kernels.kernel("GPU", "scale")
        )
    with pytest.raises(deviced.InvalidArgument, match="run by `launch`"):
        sandbox.create_stream().run(build(sandbox, "scale"), X)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("stray", [1 << 45], "(signal 11|illegal).* while running the kernel stray"),
        ("spin", [], "ran out of time while running the kernel spin, with a timeout of 4 s"),
    ],
)
def test_a_fault_costs_the_sandbox_and_nothing_else(
    machine, device, executor, sandbox, name, arguments, cause
):
    weights, served, done = executor.create_stream().upload(np.eye(8)), [], threading.Event()

    def serve():
        while not done.wait(0.01):
            served.append(np.asarray(np.tanh(np.ones(8) @ weights)).sum())

    (serving := threading.Thread(target=serve)).start()
    wait_until(lambda: served)
    before, pid = machine.lookup_device(device), sandbox.pid
    guilty, bystander = sandbox.create_stream(), sandbox.create_stream()
    kept = bystander.upload(X)
    guilty.launch(build(sandbox, name), Out(Spec(2, "int32")), *arguments, **ONE, timeout=4)
    for attempt in (guilty.sync, lambda: bystander.download(kept)):
        with pytest.raises(deviced.DeviceLost, match=f"the sandbox of .*{cause}"):
            attempt()

    fresh = machine.get_or_create_executor(device, sandbox=True)
    result = fresh.create_stream().launch(
        build(fresh, "scale"), X, 1, 100, Out(X), grid=100, block=1
    )
    assert_same(np.asarray(result), X + 100)
    count = len(served)
    wait_until(lambda: len(served) > count)
    done.set()
    serving.join()
    assert served == pytest.approx([8 * np.tanh(1)] * len(served))
    assert (machine.lookup_device(device), is_gone(pid)) == (before, True)


def test_an_idle_sandbox_closes_and_its_kernels_stay_on_disk(request, device):
    flags = {"accelerators": EVERY_ACCELERATOR, "sandbox_idle_seconds": 1}
    with deviced.local_server(**flags) as address, deviced.connect(address) as client:
        sandbox, marker = (
            open_executor(request.config, client, x, sandbox=True) for x in (device, "cpu:0")
        )
        held = build(sandbox, "scale")
        wait_until(lambda: is_gone(marker.pid))
        marker = client.get_or_create_executor("cpu:0", sandbox=True)
        wait_until(lambda: is_gone(marker.pid))
        assert (held.cache_status, client.list_executors()) == ("miss", [sandbox])
        del held
        wait_until(lambda: is_gone(sandbox.pid))
        with pytest.raises(deviced.DeviceLost, match="after 1 idle seconds"):
            sandbox.stats()
        scale = build(reopened := client.get_or_create_executor(device, sandbox=True), "scale")
        result = reopened.create_stream().launch(scale, X, 1, 100, Out(X), grid=100, block=1)
        assert (scale.cache_status, np.asarray(result)[1]) == ("disk", 101)
