"""NVRTC compiles the CUDA dialect of the conformance tests' kernels. No card is used."""

import importlib.util
import re

import numpy as np
import pytest

import deviced
from deviced import Spec
from deviced.common.graph import Graph
from deviced.common.kernel import Parameter
from deviced.v1.device_pb2 import DeviceDescription
from deviced_server.backends.cuda.dialect import DIALECT
from deviced_server.fusion.clike import calls, nests, source
from deviced_server.fusion.cost import CostModel
from deviced_server.fusion.planner import plan
from deviced_server.fusion.program import Call
from deviced_server.fusion.schedule import schedule
from deviced_server.fusion.simplify import simplify
from support import kernels
from support.op_cases import CASES, UFUNC_CASES, op_of
from support.random_graphs import random_function

pytestmark = [
    pytest.mark.skipif(
        not importlib.util.find_spec("cuda"), reason="needs the extra `cuda`, a large download"
    ),
    pytest.mark.parametrize("architecture", ["sm_80", "sm_90"]),
]

CARD = DeviceDescription(
    core_count=108,
    vector_bytes=256,
    clock_hz=14 * 10**8,
    memory_bandwidth=2 * 10**12,
    max_block_threads=1024,
)


@pytest.fixture
def nvrtc():
    return importlib.import_module("deviced_server.backends.cuda.nvrtc")


@pytest.fixture
def compiled(nvrtc, architecture):
    def compile_all(*graphs):
        model, texts = CostModel(CARD), []
        for graph in graphs:
            program, loops = schedule(graph, plan(simplify(graph, model), model), model)
            texts += map(nests.emit, loops)
            launches = (calls.launches_for(x) for x, _ in program.steps if isinstance(x, Call))
            texts += (each.kernel for step in launches for each in step or ())
        built = nvrtc.compile_generated(source.module(DIALECT, texts), architecture)
        assert built.cubin.startswith(b"\x7fELF")
        assert set(re.findall(r"\.entry (\w+)", built.ptx)) == {each.name for each in texts}
        return built.ptx

    return compile_all


def test_every_op(compiled):
    assert compiled(*(Graph.of_one(op_of(each)) for each in CASES)).count(".entry") > 100


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float64"])
def test_every_ufunc_on_other_types(compiled, dtype):
    def apply_all(*operands):
        for name, given, _ in UFUNC_CASES:
            try:
                yield getattr(np, name)(*operands[: len(given)])
            except deviced.InvalidArgument:
                continue

    assert compiled(deviced.trace(lambda *x: list(apply_all(*x)), *[Spec(5, dtype)] * 2))


def test_random_graphs(compiled):
    cases = (random_function(seed, most) for seed in range(15) for most in (3000, 600_000))
    assert compiled(*(deviced.trace(function, *operands) for function, operands in cases))


def test_shared_memory_does_not_grow_with_the_number_of_folds(compiled):
    def chained(x):
        for _ in range(30):
            x = x / x.sum(1, keepdims=True) + 1
        return x, sum((x * n).sum(1) for n in range(2, 32))

    ptx = compiled(deviced.trace(chained, Spec((2048, 4096), "float64")))
    for entry in ptx.split(".entry")[1:]:
        assert 0 < sum(map(int, re.findall(r"\.shared .*\[(\d+)\];", entry))) <= 4096


def test_macros_of_any_name_and_the_toolkit_s_headers(nvrtc, architecture):
    headers = ["mma.h", "cooperative_groups.h", "cuda/std/cstdint", "cub/warp/warp_reduce.cuh"]
    source = "".join(f"#include <{each}>\n" for each in headers)
    source += "#define T float\n#define dtype 1\n#define code 2\n__global__ void k(T* x) {}"
    (parameter,) = nvrtc.compile_kernel(deviced.Kernel(source, "k"), architecture).parameters
    assert Parameter.from_proto(parameter) == ("write", "f4", 0)


def test_loads_are_wide_and_arithmetic_is_as_written(compiled):
    matrix = Spec((4096, 4096), "float32")
    ptx = compiled(deviced.trace(lambda x: (x * x + x) / x.sum(1, keepdims=True), matrix))
    for wanted in (
        r"ld\.global\.v4",
        r"st\.global\.v4",
        r"div\.rn\.f32",
        r"bar\.sync",
        r"st\.shared",
    ):
        assert re.search(wanted, ptx)
    assert not re.search(r"fma\.|\.ftz|ld\.global\.[fb]32|\.local", ptx)


def test_source_kernels_tell_their_parameters(nvrtc, architecture):
    def parameters(kernel):
        return list(
            map(Parameter.from_proto, nvrtc.compile_kernel(kernel, architecture).parameters)
        )

    found = {name: parameters(kernels.kernel("GPU", name)) for name in kernels.NAMES}
    assert found["scale"] == [
        ("read", "f4", 0),
        ("value", "f4", 4),
        ("value", "i4", 4),
        ("write", "f4", 0),
    ]
    assert found["accumulate"][-1] == ("value", None, 8)
    template = """
        #include <cuda_fp16.h>
        namespace ours {
        template <class T, int N> __global__ void fill(T* __restrict__ x, __half h) { x[N] = N; }
        }
        extern "C" __global__ void plain() {}
    """
    instance = deviced.Kernel(template, "ours::fill<unsigned short, 4>")
    assert parameters(instance) == [("write", "u2", 0), ("value", None, 2)]
    assert nvrtc.compile_kernel(instance, architecture).symbol.startswith("_ZN4ours4fillItLi4E")
    assert parameters(deviced.Kernel(template, "plain")) == []


def test_a_compile_error_has_the_log_and_the_line(nvrtc, architecture):
    broken = kernels.kernel("GPU", "broken", "\nKERNEL broken(int* x) {\n  x[0] = undeclared;\n}")
    with pytest.raises(deviced.InvalidArgument, match=r"kernel\.cu\(3\).*undeclared"):
        nvrtc.compile_kernel(broken, architecture)
    with pytest.raises(deviced.InvalidArgument, match="absent"):
        nvrtc.compile_kernel(kernels.kernel("GPU", "absent"), architecture)
