"""The files that a model comes in: large, split, damaged or reaching for others."""

import hashlib
import random

import grpc
import numpy as np
import onnx
import pytest
import skl2onnx
from sklearn.linear_model import LogisticRegression

import deviced
from deviced import OnnxModel
from support.models import dense, in_process, parsed, saved
from support.oracle import assert_same, downloaded
from support.raw import error_info, request

X = np.random.default_rng(1).standard_normal((5, 4), "float32")


@pytest.fixture(scope="module")
def address():
    with deviced.local_server() as address:
        yield address


def external(tensor, location, nbytes):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="length", value=str(nbytes))


def test_external_data_is_part_of_a_model_s_identity(executor, stream, tmp_path):
    for seed, status in ((11, "miss"), (12, "miss"), (11, "hit")):
        (folder := tmp_path / f"{seed} {status}" / "poids é").mkdir(parents=True)
        options = {"save_as_external_data": True, "location": "./poids é/w.bin"}
        file = saved(dense(seed), folder.parent / "model.onnx", **options)
        model = executor.get_or_create_primitive(OnnxModel(file))
        assert model.cache_status == status
        assert_same(downloaded(stream.run(model, X)), in_process(dense(seed), x=X))
    with pytest.raises(deviced.InvalidArgument, match="give its path"):
        OnnxModel(file.read_bytes())
    (folder / "w.bin").unlink()
    with pytest.raises(deviced.NotFound, match=r"w\.bin"):
        OnnxModel(file)


def test_a_path_and_bytes_are_the_same_model(tmp_path):
    file = saved(dense(), tmp_path / "model.onnx")
    assert OnnxModel(file) == OnnxModel(str(file)) == OnnxModel(file.read_bytes())


def test_a_model_over_2_gib(tmp_path):
    rows, marked = 540_000, np.arange(1024, dtype="float32")
    text = "look (int64[n] ids) => (float[n, 1024] found) { found = Gather(w, ids) }"
    model = parsed(text, w=np.zeros((1, 1024), "float32"))
    model.graph.initializer[0].dims[0] = rows
    external(model.graph.initializer[0], "w.bin", rows * 4096)
    with open(tmp_path / "w.bin", "wb") as sparse:
        sparse.seek((rows - 1) * 4096)
        sparse.write(marked.tobytes())
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with deviced.local_server() as address, deviced.connect(address) as client:
        executor = client.get_or_create_executor("cpu:0")
        loaded = executor.get_or_create_primitive(OnnxModel(tmp_path / "model.onnx"))
        found = executor.create_stream().run(loaded, [rows - 1, 0])["found"]
        assert_same(np.asarray(found), np.stack([marked, marked * 0]))
        assert executor.memory_in_use() > 2**31


def in_a_weight(location):
    external((model := dense()).graph.initializer[0], location, 48)
    return model


def in_a_branch(location):
    model = parsed("""choose (bool c) => (float[12] y) {
        y = If(c) <then_branch = a () => (float[12] t) { t = Constant<value = float[12] {0}>() },
                   else_branch = b () => (float[12] e) { e = Constant<value = float[12] {0}>() }>
    }""")
    tensor = model.graph.node[0].attribute[0].g.node[0].attribute[0].t
    tensor.ClearField("float_data")
    external(tensor, location, 48)
    return model


async def upload(raw, content, *chunks, **others):
    """Uploads with none of the client's checks."""
    files = [
        {"path": path, "size_bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for path, data in {"": content, **others}.items()
    ]
    first = {
        "scope": {"executor_id": raw.executor_id},
        "primitive_descriptor": {"model": {"files": files}},
    }
    rest = [request("UploadModel", data=each) for each in chunks or (content, *others.values())]
    with pytest.raises(grpc.RpcError) as raised:
        await raw.send_all("UploadModel", request("UploadModel", request=first), *rest)
    return error_info(raised.value).reason, raised.value.details()


@pytest.mark.parametrize("make", [in_a_weight, in_a_branch])
async def test_a_model_reads_no_file_of_the_server_s(raw, tmp_path, make):
    (secret := tmp_path / "secret").write_bytes(bytes(48))
    for location in (str(secret), "../" * 20 + str(secret), "a/../../secret", "..\\secret", ""):
        content = make(location).SerializeToString()
        with pytest.raises(deviced.InvalidArgument, match="no file within its own folder"):
            OnnxModel(content)
        reason, message = await upload(raw, content)
        assert (reason, "no file within its own folder" in message) == ("BAD_MODEL", True)
    assert "did not bring it" in (await upload(raw, make("secret").SerializeToString()))[1]


async def test_a_model_writes_and_loads_no_file_either(raw, tmp_path):
    content = dense(20).SerializeToString()
    for path in (str(tmp_path / "made"), "../made"):
        assert (await upload(raw, content, **{path: b"1"}))[0] == "BAD_MODEL"
    assert (await upload(raw, content, **{"a": b"1", "a/b": b"1"}))[0] == "BAD_MODEL"
    (model := dense()).graph.node[0].op_type = "EPContext"
    assert "EPContext" in (await upload(raw, model.SerializeToString()))[1]
    assert list(tmp_path.iterdir()) == []


async def test_the_server_verifies_the_bytes(raw, executor, stream):
    content, other = (dense(seed).SerializeToString() for seed in (21, 22))
    assert "do not match its digest" in (await upload(raw, content, other))[1]
    assert (await upload(raw, content, content[:-1]))[0] == "WRONG_BYTE_COUNT"
    model = executor.get_or_create_primitive(OnnxModel(content))
    assert_same(downloaded(stream.run(model, X)), in_process(content, x=X))


def test_a_damaged_model_is_refused_and_harms_nobody(executor, stream):
    content, chance = dense(23).SerializeToString(), random.Random(0)
    damaged = [content[: len(content) // 2], b"<html>Not found</html>", chance.randbytes(500)]
    damaged += [content.replace(b"Relu", b"Nope"), content.replace(b"product", b"missing", 1)]
    for each in damaged:
        with pytest.raises(deviced.InvalidArgument, match=r"does not load|not an ONNX") as raised:
            executor.get_or_create_primitive(OnnxModel(each))
        assert (raised.value.reason, "draft-" in str(raised.value)) == ("BAD_MODEL", False)
    for each, message in [(b"", "empty"), (b"version https://git-lfs.github.com/spec/v1", "LFS")]:
        with pytest.raises(deviced.InvalidArgument, match=message):
            OnnxModel(each)
    assert np.asarray(stream.run("add", np.ones(1), 1)) == 2


def test_a_scikit_learn_export_names_the_option_that_it_needs(executor, stream):
    def export(labels, **options):
        fitted = LogisticRegression().fit(X, labels)
        return fitted, OnnxModel(skl2onnx.to_onnx(fitted, X, options=options).SerializeToString())

    with pytest.raises(deviced.InvalidArgument, match="'zipmap': False"):
        executor.get_or_create_primitive(export([0, 1, 0, 1, 2])[1])
    with pytest.raises(deviced.InvalidArgument, match="integer labels"):
        executor.get_or_create_primitive(export(list("ababc"), zipmap=False)[1])
    fitted, plain = export([0, 1, 0, 1, 2], zipmap=False)
    found = downloaded(stream.run(executor.get_or_create_primitive(plain), X))
    assert_same(found["label"], fitted.predict(X))
    np.testing.assert_allclose(found["probabilities"], fitted.predict_proba(X), rtol=1e-5)
