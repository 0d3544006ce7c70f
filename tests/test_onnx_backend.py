"""The onnx package's own node tests: what passes in ONNX Runtime passes through the service."""

import concurrent.futures
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.loader import load_model_tests

import deviced

SAMPLE = 50
OUR_TYPES = """
    BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 BFLOAT16 FLOAT DOUBLE
"""


def is_ours(value):
    return onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type) in OUR_TYPES.split()


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def check(case, run):
    for inputs, expected in case.data_sets:
        names = (each.name for each in case.model.graph.input)
        found = run(dict(zip(names, map(as_array, inputs), strict=True)))
        for ours, theirs in zip(found, map(as_array, expected), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours, theirs, case.rtol, case.atol)


def passes_in_process(case):
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString())
        check(case, lambda inputs: session.run(None, inputs))
    except Exception:
        return False
    return True


@pytest.mark.timeout(3600)
def test_the_node_tests(request, whole_host):
    def failure(case):
        try:
            model = whole_host.get_or_create_primitive(
                deviced.OnnxModel(case.model.SerializeToString())
            )
            stream = whole_host.create_stream()
            check(case, lambda inputs: map(np.asarray, stream.run(model, inputs).values()))
        except (deviced.Error, AssertionError) as cause:
            return f"{case.name}: {cause}"

    onnxruntime.set_default_logger_severity(4)
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    cases = [x for x in cases if all(map(is_ours, (*x.model.graph.input, *x.model.graph.output)))]
    cases = list(
        filter(passes_in_process, cases[:: 1 if request.config.getoption("--thorough") else SAMPLE])
    )
    print(f"{len(cases)} cases pass in ONNX Runtime")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(filter(None, pool.map(failure, cases))) == []
    assert len(cases) > 15
