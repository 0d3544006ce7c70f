"""Small ONNX models, and ONNX Runtime in this process as their oracle."""

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnx import numpy_helper, parser

import deviced

ENCODER = "Xenova/all-MiniLM-L6-v2"
COUNTING = """count (int64 turns, bool go, double x) => (double y) {
    y = Loop(turns, go, x) <body = turn (int64 n, bool on, double a) => (bool still, double b) {
        still = Identity(on)
        step = Cast<to = 11>(n)
        b = Add(a, step)
    }>
}"""
DIVIDING = "divide (int32[n] a, int32[n] b) => (int32[n] c) { c = Div(a, b) }"
# ONNX Runtime lets the CPU trap on these.
FATAL = {"a": [-(2**31)] * 2, "b": [-1] * 2}


def parsed(text, **weights):
    """Takes a graph in ONNX's text syntax."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def load(executor, text, **weights):
    model = deviced.OnnxModel(parsed(text, **weights).SerializeToString())
    return executor.get_or_create_primitive(model)


def dense(seed=0, rows=4, columns=3):
    """It has two outputs, one of whose shape only a run can tell."""
    weights = np.random.default_rng(seed).standard_normal((rows, columns), "float32")
    text = f"""dense (float[batch, {rows}] x) => (float[batch, {columns}] y, int64[2, ?] where) {{
        product = MatMul(x, w)
        y = Relu(product)
        where = NonZero(y)
    }}"""
    return parsed(text, w=weights)


def saved(model, file, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, file, size_threshold=0, **options)
    return file


def in_process(model, **inputs):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def from_the_hub(file):
    try:
        return hf_hub_download(ENCODER, file)
    except OSError as cause:
        pytest.skip(f"needs to download {ENCODER}: {cause}")
