"""What is fused and why, as `explain` tells it; and what a graph costs in memory and in waiting."""

import json
import re
import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import psutil
import pytest

import deviced
from deviced import Spec
from deviced.v1.device_pb2 import DeviceDescription
from deviced_server.fusion.cost import CostModel
from deviced_server.fusion.llvm.emitter import emit
from deviced_server.fusion.llvm.layout import Target
from deviced_server.fusion.planner import plan as plan_fusion
from deviced_server.fusion.schedule import schedule
from deviced_server.fusion.simplify import simplify
from support.oracle import assert_same
from support.processes import BIN, run, wait_until

ROWS, COLUMNS = 2048, 1024
MATRIX, ROW = Spec((ROWS, COLUMNS), "float32"), Spec(COLUMNS, "float32")


def softmax(x):
    grown = np.exp(x - x.max(-1, keepdims=True))
    return grown / grown.sum(-1, keepdims=True)


def layer_norm(x, gain):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain


def dense(x, weights, bias):
    return np.maximum(x @ weights.T + bias, 0)


def momentum(weights, gradient, velocity):
    velocity = 0.9 * velocity + gradient
    return weights - 0.1 * velocity, velocity


def chain(x, length):
    for turn in range(length):
        x = x * 3 + turn
    return x


@pytest.fixture
def explain(whole_host):
    return lambda *traced, **fixed: whole_host.explain(
        deviced.trace(*traced, **fixed), measure=False
    )


@pytest.mark.parametrize(
    ("function", "operands", "kind", "read", "written"),
    [
        (lambda x, b: np.tanh(x + b) * x, [MATRIX, ROW], "loop", MATRIX.nbytes + ROW.nbytes, 1),
        (softmax, [MATRIX], "reduction", MATRIX.nbytes, 1),
        (layer_norm, [MATRIX, ROW], "reduction", MATRIX.nbytes + ROW.nbytes, 1),
        (lambda x: np.exp(x.T) + 1, [MATRIX], "transpose", MATRIX.nbytes, 1),
        (momentum, [MATRIX] * 3, "loop", 3 * MATRIX.nbytes, 2),
        (lambda x: (x.min(1), (x * x).sum(1)), [MATRIX], "reduction", MATRIX.nbytes, 2 / COLUMNS),
    ],
)
def test_one_kernel_moves_each_byte_once(explain, function, operands, kind, read, written):
    plan = explain(function, *operands)
    (kernel,) = plan.kernels
    assert (kernel.kind, kernel.bytes_read) == (kind, read)
    assert (kernel.bytes_written, plan.workspace_bytes) == (written * MATRIX.nbytes, 0)
    assert all(each.fused for each in plan.decisions)


def test_a_matmul_is_a_library_call_whose_epilogue_is_one_kernel_in_place(explain):
    plan = explain(dense, MATRIX, Spec((COLUMNS, COLUMNS), "float32"), ROW)
    product, epilogue = plan.kernels
    assert (product.kind, product.flops) == ("library", 2 * ROWS * COLUMNS**2)
    assert (epilogue.kind, epilogue.after, plan.workspace_bytes) == ("loop", (0,), 0)
    assert [(each.fused, each.reason[:9]) for each in plan.decisions] == [
        (False, "matmul ru"),
        (True, "it saves "),
    ]


def test_repeated_and_dead_code_cost_nothing(explain):
    def wasteful(x):
        np.sort(x) @ x.T
        return np.exp(x + 1) * np.exp(x + 1)

    (kernel,) = explain(wasteful, MATRIX).kernels
    assert kernel.flops == explain(lambda x: np.square(np.exp(x + 1)), MATRIX).kernels[0].flops


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * np.sin(np.tan(x[0])), "computing it again"),
        (lambda x: x.sum(1).max(), "different rows"),
        (lambda x: np.sort(x + 1), "sort runs in a library"),
        (lambda x: (x + 1).reshape(-1) * 2, "a reshape merges its axes"),
        (lambda x: chain(x, 150), "too long"),
    ],
)
def test_a_pair_that_stays_apart_says_why(explain, function, reason):
    apart = [each.reason for each in explain(function, MATRIX).decisions if not each.fused]
    assert apart
    assert all(reason in each for each in apart)


def test_intermediates_reuse_memory(whole_host):
    def layers(x, weights):
        for _ in range(30):
            x = np.tanh(x @ weights)
        return x

    operands = np.ones((512, 256), "float32"), np.eye(256, dtype="float32")
    plan = whole_host.explain(deviced.trace(layers, *operands))
    assert (len(plan.kernels), plan.workspace_bytes) == (60, 2 * operands[0].nbytes)
    assert all(each.measured_seconds > 0 and each.predicted_seconds > 0 for each in plan.kernels)
    assert plan.analyses.hits > 0


def test_a_sum_of_many_products_keeps_few_of_them(explain):
    def experts(x, weights):
        return sum(x @ each for each in weights)

    plan = explain(experts, Spec((ROWS, 64), "float32"), Spec((64, 64, COLUMNS), "float32"))
    assert plan.workspace_bytes <= 4 * MATRIX.nbytes


def test_a_graph_s_memory_counts_against_the_device():
    with deviced.local_server(host_memory="64MiB") as address, deviced.connect(address) as client:
        executor = client.get_or_create_executor("cpu:0")
        stream, x = executor.create_stream(), np.ones(5000, "float32")
        assert stream.download(stream.run(lambda x: (x[:, None] * x).sum(), x)) == 25e6
        assert executor.stats().memory_peak < 1e6
        too_large = deviced.trace(lambda x: np.sort(x[:, None] * x).sum(), x)
        stream.run(too_large, x)
        for attempt in (stream.sync, lambda: executor.explain(too_large)):
            with pytest.raises(deviced.ResourceExhausted):
                attempt()
        assert executor.explain(too_large, measure=False).workspace_bytes >= 200e6
        assert executor.memory_in_use() == 0


def test_other_clients_work_while_a_large_graph_is_planned(own_address):
    x = np.arange(5)
    with deviced.connect(own_address) as planning, deviced.connect(own_address) as other:
        executor = other.get_or_create_executor("cpu:0")
        stream = planning.get_or_create_executor("cpu:0").create_stream()
        result = stream.run(chain, x, length=1000)
        wait_until(children := psutil.Process(executor.pid).children)
        (compiler,) = children()
        compiler.suspend()
        with executor.create_stream() as unaffected:
            assert_same(np.asarray(unaffected.run(lambda x: x * x + 1, x)), x * x + 1)
        compiler.resume()
        assert_same(stream.download(result), chain(x, 1000))

        stream.run(chain, x, length=1001)
        wait_until(children)
        children()[0].kill()
        with pytest.raises(deviced.Unavailable, match="the compiler was ended by signal 9"):
            stream.sync()
        assert executor.stats().streams


def test_eviction_frees_the_code_and_a_held_graph_keeps_it():
    with deviced.local_server(disk_cache_bytes=0) as address, deviced.connect(address) as client:
        executor = client.get_or_create_executor("cpu:0")

        def code_bytes():
            executor.stats()
            maps = psutil.Process(executor.pid).memory_maps(grouped=False)
            return sum(each.size for each in maps if "x" in each.perms and each.path == "[anon]")

        def build(length):
            return executor.get_or_create_primitive(deviced.trace(np.exp, Spec(length, "float32")))

        held = build(1)
        with_one = code_bytes()
        for length in range(2, 40):
            build(length)
        assert code_bytes() >= with_one + 38 * 4096
        assert client.primitive_cache.stats().bytes >= 38 * 4096
        client.primitive_cache.clear()
        wait_until(lambda: code_bytes() == with_one)
        assert np.asarray(executor.create_stream().run(held, np.zeros(1, "float32"))) == 1


@pytest.fixture
def command(address, tmp_path):
    (tmp_path / "model.py").write_text(
        "import numpy as np\ndef dense(x, w, k):\n    return np.tanh(x @ w * k)\n"
    )

    def explain(*arguments):
        return run(BIN / "deviced", "--address", address, "explain", *arguments, cwd=tmp_path)

    return explain


DENSE = "float32[64,32]", "float32[32, 16]", "float"


def test_the_command_explains_a_function_or_a_cached_graph(command, client, executor):
    text = command("model.py:dense", *DENSE).stdout
    for expected in (
        "kernel 0: library",
        "predicted",
        "measured",
        "apart  %3 matmul -> %4 multiply",
    ):
        assert expected in text
    plan = json.loads(command("model:dense", *DENSE, "--json", "--no-measure").stdout)
    assert plan["kernels"][-1]["instructions"] == [4, 5]
    assert plan["kernels"][-1]["measured_seconds"] is None

    graph = executor.get_or_create_primitive(deviced.trace(softmax, Spec((3, 9), "f8"))).descriptor
    (entry,) = (each for each in client.primitive_cache.entries() if each.descriptor == graph)
    assert "kernel 0: reduction" in command(entry.digest[:12]).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.py:absent"], "cannot load 'absent'"),
        (["absent.py:dense"], "No such file"),
        (["model.py:dense", "float32[3]"], "missing 2 required"),
        (["model.py:dense", "3"], "is not an operand"),
        (["zzz"], "0 cached graphs"),
    ],
)
def test_the_command_names_a_mistake(command, arguments, message):
    done = command(*arguments)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_the_plan(command):
    source = command("model.py:dense", *DENSE, "--dot").stdout
    drawn = json.loads(subprocess.check_output(["dot", "-Tjson"], input=source, text=True))
    assert (len(drawn["objects"]), len(drawn["edges"])) == (2, 1)


@pytest.mark.parametrize(
    ("triple", "cpu", "vector_bytes"),
    [("aarch64-linux-gnu", "neoverse-n1", 16), ("x86_64-linux-gnu", "icelake-server", 64)],
)
def test_other_cpus_get_vector_code(triple, cpu, vector_bytes):
    def function(x, y):
        return np.tanh(x.T).astype("i2"), np.log(np.exp(x).sum(1)), np.sin(y) // 2 > y.max(0)

    specs = deviced.Spec((999, 1001), "float32"), deviced.Spec((999, 70), "float64")
    graph = deviced.trace(function, *specs)
    model = CostModel(
        DeviceDescription(
            core_count=8, vector_bytes=vector_bytes, clock_hz=10**9, memory_bandwidth=10**10
        )
    )
    _, nests = schedule(graph, plan_fusion(simplify(graph, model), model), model)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu)
    module = llvm.parse_assembly(emit(nests, Target(vector_bytes, 1 << 20, "aarch64" in triple)))
    multiply_add = r"fmla\s+v\d+\.4s" if "aarch64" in triple else r"vfmadd\d+ps.*zmm"
    assert re.search(multiply_add, machine.emit_assembly(module))
