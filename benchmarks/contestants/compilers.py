"""Times the functions in NumPy, jax.jit, numexpr and ONNX Runtime, for benchmarks/fusion.py.

It reads a case from each line of standard input, and answers with a line of seconds by name.
"""

import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from functions import CASES, assert_close, operands_for, seconds_per_call

CORES = len(os.sched_getaffinity(0))
# The functions for which ONNX Runtime has a hand-written kernel.
ONNX_OPS = {
    "GELU": ("FastGelu", {"domain": "com.microsoft"}),
    "softmax": ("Softmax", {}),
    "layer norm": ("LayerNormalization", {}),
    "RMS norm": ("RMSNormalization", {"epsilon": 1e-6}),
    "log-sum-exp": ("ReduceLogSumExp", {"axes": [1], "keepdims": 0}),
}


def with_jax(name: str, size: str, operands: list[Any], expected: Any) -> dict[str, float]:
    import jax

    jax.config.update("jax_enable_x64", True)
    resident = [each if isinstance(each, float) else jax.device_put(each) for each in operands]
    function = jax.jit(partial(CASES[name].function, jax.numpy))
    began = time.perf_counter()
    lowered = function.lower(*resident)
    traced = time.perf_counter()
    lowered.compile()
    ended = time.perf_counter()
    assert_close(function(*resident), expected)
    seconds = seconds_per_call(lambda: function(*resident), size, jax.block_until_ready)
    return {
        "jax.jit": seconds,
        "jax compile": ended - traced,
        "jax trace and compile": ended - began,
    }


def with_numexpr(name: str, size: str, operands: list[Any], expected: Any) -> dict[str, float]:
    import numexpr
    from expressions import recorded

    numexpr.set_num_threads(CORES)
    call = partial(recorded(CASES[name].function, operands), *operands)
    assert_close(call(), expected)
    return {"numexpr": seconds_per_call(call, size)}


def with_onnxruntime(name: str, size: str, operands: list[Any], expected: Any) -> dict[str, float]:
    import onnxruntime
    from onnx import helper

    dtype = operands[0].dtype
    if name not in ONNX_OPS or (name, dtype) == ("GELU", "float64"):
        return {}
    op, attributes = ONNX_OPS[name]
    kind, names = helper.np_dtype_to_tensor_dtype(dtype), [f"x{n}" for n in range(len(operands))]
    pairs = zip([*names, "y"], [*operands, expected], strict=True)
    *inputs, output = (helper.make_tensor_value_info(n, kind, x.shape) for n, x in pairs)
    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], **attributes)], op, inputs, [output]
    )
    version = 23 if op == "RMSNormalization" else 17
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options)
    # It writes into one array every time, as a pooled device does.
    binding, result = session.io_binding(), np.empty_like(expected)
    for each, operand in zip(names, operands, strict=True):
        binding.bind_cpu_input(each, operand)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(result))
    seconds = seconds_per_call(partial(session.run_with_iobinding, binding), size)
    assert_close(result, expected)
    return {"ONNX Runtime": seconds}


PEERS: dict[str, Callable[..., dict[str, float]]] = {
    "jax": with_jax,
    "numexpr": with_numexpr,
    "onnxruntime": with_onnxruntime,
}

if __name__ == "__main__":
    for line in sys.stdin:
        name, size, dtype = json.loads(line)
        operands = operands_for(name, size, dtype)
        call = partial(CASES[name].function, np, *operands)
        figures, expected = {"NumPy": seconds_per_call(call, size)}, call()
        for package, measure in PEERS.items():
            if importlib.util.find_spec(package):
                figures |= measure(name, size, operands, expected)
        print(json.dumps(figures), flush=True)
