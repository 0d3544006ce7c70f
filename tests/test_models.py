"""A model's inputs and outputs, and work on outputs whose shape is not yet known."""

import operator

import grpc
import numpy as np
import pytest

import deviced
from deviced import OnnxModel, Spec
from support.models import COUNTING, dense, in_process, load, saved
from support.oracle import assert_same, downloaded
from support.processes import BIN, run, wait_until
from support.raw import error_info, spec

X = np.random.default_rng(1).standard_normal((5, 4), "float32")
DENSE = OnnxModel(dense().SerializeToString())
Y, WHERE = in_process(dense(), x=X).values()
TWO_INPUTS = "add (int64[n] a, int64[n] b) => (int64[n] c) { c = Add(a, b) }"


@pytest.fixture
def model(executor):
    return executor.get_or_create_primitive(DENSE)


def test_a_model_tells_its_inputs_and_outputs(model):
    assert model.inputs == {"x": (("batch", 4), "float32")}
    assert model.outputs == {"y": (("batch", 3), "float32"), "where": ((2, None), "int64")}


@pytest.mark.parametrize("rows", [0, 1, 5, 300_000])
def test_results_are_those_of_onnx_runtime(stream, model, rows):
    x = np.random.default_rng(rows).standard_normal((rows, 4), "float32")
    assert_same(downloaded(stream.run(model, {"x": x})), in_process(dense(), x=x))


def test_inputs_come_by_dict_by_keyword_or_alone(executor, stream, model):
    for outputs in (stream.run(model, x=stream.upload(X)), stream.run(model, X.tolist())):
        assert_same(np.asarray(outputs["y"]), Y)
    assert_same(np.asarray(stream.run(model, np.asfortranarray(X))["y"]), Y)
    total = stream.run(load(executor, TWO_INPUTS), {"b": [1, 2]}, a=(10, 20))["c"]
    assert_same(np.asarray(total), np.array([11, 22]))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": X}, r"takes \{x: float32\[batch,4\]\} by name, and is given \['z'\]"),
        ({"x": X, "z": X}, r"is given \['x', 'z'\]"),
        ({}, r"is given \[\]"),
        ({"x": X[0]}, r"'x' is float32\[batch,4\], and is given float32\[4\]"),
        ({"x": X.T}, r"is given float32\[4,5\]"),
        ({"x": X.astype(float)}, r"is given float64\[5,4\]"),
        ({"x": [[1.0], [1.0, 2.0]]}, "is no array"),
        ({"x": [[None, 1, 2, 3]]}, "devices do not hold"),
    ],
)
def test_a_wrong_input_raises_at_the_call(stream, model, inputs, message):
    with pytest.raises(deviced.InvalidArgument, match=message):
        stream.run(model, inputs)
    stream.sync()


def test_a_list_takes_an_input_s_type_only_if_it_fits(executor, stream):
    with pytest.raises(deviced.InvalidArgument, match="is given float64"):
        stream.run(load(executor, TWO_INPUTS), a=[0.5], b=[1])
    twice = load(
        executor, "same (uint8[m, n] x) => (uint8[m, n] y, uint8[m, n] y) { y = Identity(x) }"
    )
    with pytest.raises(deviced.InvalidArgument, match="300 does not fit an input of uint8"):
        stream.run(twice, [np.array([1, 300])])
    with pytest.raises(deviced.InvalidArgument, match="a list, with no name"):
        stream.run(twice, [[1]], x=[[2]])
    assert_same(downloaded(stream.run(twice, [[]])), {"y": np.zeros((1, 0), "uint8")})


def test_a_failed_run_fails_its_stream_alone(executor, stream):
    add = load(executor, TWO_INPUTS)
    later = stream.run("negative", stream.run(add, a=[1, 2], b=[1, 2, 3])["c"])
    with pytest.raises(deviced.InvalidArgument, match="the model failed") as raised:
        later.spec()
    assert (raised.value.reason, stream.ok()) == ("MODEL_FAILED", False)
    assert np.asarray(executor.create_stream().run(add, a=[1], b=[2])["c"]) == 3


def test_a_model_that_never_ends_stops_when_cancelled_or_abandoned(address, executor):
    text, endless = COUNTING, {"turns": 2**62, "go": True, "x": 1.0}
    stream = executor.create_stream()
    y = stream.run(load(executor, text), endless)["y"]
    with pytest.raises(deviced.DeadlineExceeded):
        y.spec(timeout=0.1)
    stream.cancel()
    with pytest.raises(deviced.Cancelled):
        y.spec()
    with deviced.connect(address) as other:
        theirs = other.get_or_create_executor("cpu:0")
        y = theirs.create_stream().run(load(theirs, text), endless)["y"]
        with pytest.raises(deviced.DeadlineExceeded):
            y.spec(timeout=0.1)
    with pytest.raises(deviced.DeadlineExceeded), executor.create_stream() as request:
        request.run(load(executor, text), endless)["y"].spec(timeout=0.1)
    wait_until(lambda: executor.stats().queued_commands == 0)


def test_ops_queue_on_outputs_without_waiting(executor, model):
    with executor.create_stream() as stream:
        y = stream.run(model, X)["y"]
        results = [np.tanh(y * 2 + 1), y.sum(axis=0), y @ Y.T, *stream.run("top_k", y, k=2)]
        assert all("unknown until it has run" in repr(each) for each in (y, *results))
    top = -np.sort(-Y)[:, :2], np.argsort(-Y, stable=True)[:, :2]
    expected = [np.tanh(Y * 2 + 1), Y.sum(axis=0), Y @ Y.T, *top]
    assert_same(downloaded(results), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y[:, 0],
        lambda y: y[..., ::-1],
        lambda y: y[1:, None],
        lambda y: y[[0, 2]],
        lambda y: y.T,
        lambda y: y.reshape(-1),
        lambda y: y.astype("float64") ** 2,
        lambda y: y.mean(1, keepdims=True),
        lambda y: y.argmax(-1),
        lambda y: np.concatenate([y, y]),
        lambda y: np.where(y > 0, y, -1),
        lambda y: y / np.linalg.norm(y + 1, axis=1, keepdims=True),
        lambda y: y * len(y),
        lambda y: operator.iadd(y.sum(), np.float64(1)),
    ],
)
def test_numpy_s_habits_work_on_outputs(executor, model, function):
    with executor.create_stream() as stream:
        eager = function(stream.run(model, X)["y"])
        traced = stream.run(function, stream.run(model, X)["y"])
    assert_same(downloaded([eager, traced]), [function(Y)] * 2, rtol=1e-6)


def test_an_op_that_does_not_fit_an_output_fails_the_stream(stream, model):
    stream.run("add", stream.run(model, X)["y"], X)
    with pytest.raises(deviced.InvalidArgument, match=r"add.*\(5, ?3\)|float32\[5,3\]"):
        stream.sync()


def test_outputs_go_wherever_arrays_do(client, executor, stream, model):
    def y():
        return stream.run(model, X)["y"]

    assert stream.run(model, X)["where"].spec() == Spec(WHERE.shape, "int64")
    other = client.get_or_create_executor("cpu:1").create_stream()
    executor.container("c").put("y", y())
    second = executor.get_or_create_primitive(OnnxModel(dense(1, 3).SerializeToString()))
    assert_same(np.asarray(other.copy_from(y())), Y)
    assert_same(np.asarray(executor.container("c").get("y")), Y)
    assert_same(stream.download(y(), out=np.empty_like(Y)), Y)
    assert_same(downloaded(stream.run(second, y())), in_process(dense(1, 3), x=Y))
    stream.run(model, y())
    with pytest.raises(deviced.InvalidArgument, match=r"'x' is float32\[batch,4\].*\[5,3\]"):
        stream.sync()


def test_an_input_s_type_is_checked_once_it_is_known(stream, model):
    stream.run(model, stream.run("astype", stream.run(model, X)["y"] @ Y.T[:, :4], dtype="int8"))
    with pytest.raises(deviced.InvalidArgument, match=r"is given int8\[5,4\]"):
        stream.sync()


def test_an_output_that_is_an_input_or_a_weight_is_an_array_of_its_own(executor, stream):
    text = "same (float[n, 4] x) => (float[n, 4] x, float[5, 4] w) { unused = Neg(x) }"
    outputs = stream.run(load(executor, text, w=X), X * 2)
    stream.run("add", X, 7)  # It would take the input's memory, were that free.
    assert_same(downloaded(outputs), {"x": X * 2, "w": X})


async def test_under_asyncio_a_shape_is_awaited(aio_executor):
    stream = aio_executor.create_stream()
    y = stream.run(await aio_executor.get_or_create_primitive(DENSE), X)["y"]
    with pytest.raises(deviced.FailedPrecondition, match=r"await array.spec\(\)"):
        stream.run(lambda a: a + 1, y)
    assert_same(await stream.download(stream.run("add", y, 1)), Y + 1)
    assert await y.spec() == Spec((5, 3), "float32")
    assert_same(await stream.download(stream.run(lambda a: a + 1, y)), Y + 1)


async def test_the_run_rpc_needs_no_lease(client, executor, model, raw):
    executor.container("models").update({"dense": model, "array": X})
    good = {"spec": spec(5, 4), "data": X.tobytes()}
    call = {"device": "cpu:0", "container": "models", "name": "dense", "inputs": {"x": good}}
    clients = len(client.list_clients())
    outputs = (await raw.call("Run", **call)).outputs
    assert {name: x.data for name, x in outputs.items()} == {
        "y": Y.tobytes(),
        "where": WHERE.tobytes(),
    }
    assert outputs["where"].spec.shape == list(WHERE.shape)
    assert list((await raw.call("Run", **call, outputs=["y"])).outputs) == ["y"]
    for change, reason in [
        ({"name": "array"}, "NOT_A_MODEL"),
        ({"name": "absent"}, "UNKNOWN_RESOURCE"),
        ({"outputs": ["z"]}, "OPERAND_MISMATCH"),
        ({"inputs": {}}, "OPERAND_MISMATCH"),
        ({"inputs": {"x": good | {"spec": spec(4, 5)}}}, "OPERAND_MISMATCH"),
        ({"inputs": {"x": good | {"data": b"1"}}}, "WRONG_BYTE_COUNT"),
    ]:
        with pytest.raises(grpc.RpcError) as raised:
            await raw.call("Run", **call | change)
        assert error_info(raised.value).reason == reason
    assert len(client.list_clients()) == clients


def test_the_command_runs_a_model_and_stores_one(address, executor, stream, tmp_path):
    def cli(*arguments):
        return run(BIN / "deviced", *arguments, env={"DEVICED_ADDRESS": address}, cwd=tmp_path)

    saved(dense(), tmp_path / "my model.onnx")
    np.save(tmp_path / "x.npy", X)
    command = "run", "my model.onnx", "--input", "x=x.npy", "--output", "y=y.npy"
    assert "float32[5,3]" in cli(*command).stdout
    assert_same(np.load(tmp_path / "y.npy"), Y)
    assert "y.npy exists" in cli(*command).stderr
    assert "takes {x: float32[batch,4]} by name" in cli("run", "my model.onnx").stderr
    assert "NAME=FILE" in cli("run", "my model.onnx", "--input", "x.npy").stderr
    assert "model " in cli("containers", "put", "models", "dense", "my model.onnx").stdout
    assert_same(np.asarray(stream.run(executor.container("models").get("dense"), X)["y"]), Y)
