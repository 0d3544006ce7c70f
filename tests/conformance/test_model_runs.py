"""A model runs on the device, in order with the ops around it."""

import numpy as np
import pytest

import deviced
from support.models import dense, in_process
from support.oracle import assert_same


def test_a_model_between_ops_on_several_streams(executor, device):
    model = deviced.OnnxModel(dense(0, 256, 256).SerializeToString())
    if device.startswith("opencl"):
        with pytest.raises(deviced.Unimplemented, match="no provider for OPENCL"):
            executor.get_or_create_primitive(model)
        return
    loaded, x = (
        executor.get_or_create_primitive(model),
        np.random.default_rng(0).random((999, 256), "f"),
    )
    streams, results = [executor.create_stream() for _ in range(4)], []
    for scale, stream in enumerate(streams * 3, 1):
        y = stream.run(loaded, stream.run("multiply", x, scale))["y"]
        results.append(stream.run("divide", y, scale))
    expected = in_process(dense(0, 256, 256), x=x)["y"]
    assert_same(list(map(np.asarray, results)), [expected] * 12, rtol=1e-5)
