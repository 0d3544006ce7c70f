import array
import asyncio
import copy
import pickle

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import deviced
from deviced.common import chunks
from deviced.v1.array_pb2 import DownloadResponse, UploadRequest
from support.processes import until
from support.work import Gate

any_dtype = st.one_of(
    hnp.boolean_dtypes(),
    hnp.integer_dtypes(),
    hnp.unsigned_integer_dtypes(),
    hnp.floating_dtypes(),
    hnp.complex_number_dtypes(),
)

LAYOUTS = {
    "contiguous": lambda x: x,
    "fortran": np.asfortranarray,
    "strided": lambda x: x[::-2, 1::3],
    "column": lambda x: x[:, 1],
    "big-endian": lambda x: x.astype(">f8").T,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype),
    "broadcast": lambda x: np.broadcast_to(x[0], (2, *x.shape)),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1),
    "field": lambda x: np.rec.fromarrays([x.astype("i1"), x], names="a,b")["b"],
}


def assert_same(found, value):
    expected = np.asarray(value)
    expected = expected.astype(expected.dtype.type)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()
    assert found.flags.writeable


@given(hnp.arrays(any_dtype, hnp.array_shapes(min_dims=0, min_side=0)))
def test_every_type_and_shape_round_trips_bit_for_bit(stream, value):
    assert_same(stream.download(stream.upload(value)), value)


@pytest.mark.parametrize("side", [5, 1201], ids=["inline", "chunked"])
@pytest.mark.parametrize("layout", LAYOUTS)
async def test_every_layout_round_trips(stream, aio_executor, layout, side):
    value = LAYOUTS[layout](np.random.default_rng(0).uniform(0, 99, (side, side + 2)))
    assert_same(stream.download(stream.upload(value)), value)
    awaiting = aio_executor.create_stream()
    assert_same(await awaiting.download(awaiting.upload(value)), value)


@pytest.mark.parametrize("size", [2**20 - 1, 2**20, 2**20 + 1, 2**21, 2**21 + 1])
def test_sizes_around_a_chunk(stream, size):
    value = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    assert_same(stream.download(stream.upload(value)), value)


@pytest.mark.parametrize(
    "value",
    [[[1, 2], [3, 4]], (1.5, 2), [], 3, True, 2j, np.float16(2), range(3), array.array("q", [1])],
)
def test_whatever_numpy_takes_for_an_array_round_trips(stream, value):
    assert_same(stream.download(stream.upload(value)), value)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (["text"], "do not hold dtype.'<U4'"),
        (None, "do not hold dtype.'O'"),
        (np.zeros(1, "M8[s]"), "do not hold"),
        (np.zeros(1, "i4,i4"), "do not hold"),
        ([[1], [1, 2]], "inhomogeneous"),
        (np.ma.array([1, 2], mask=[0, 1]), "lose its mask"),
        (np.zeros((1,) * 33), "too many axes"),
    ],
)
def test_what_a_device_cannot_hold_is_refused(stream, value, cause):
    with pytest.raises(deviced.InvalidArgument, match=cause):
        stream.upload(value)
    stream.sync()


@pytest.mark.skipif(psutil.virtual_memory().available < 8 << 30, reason="needs 8 GiB of memory")
def test_an_array_over_2_gib_round_trips(lane):
    count = (1 << 28) + 3
    with deviced.local_server(lane=lane) as address, deviced.connect(address) as client:
        stream = client.get_or_create_executor("cpu:0").create_stream()
        values = np.arange(count)
        assert np.array_equal(stream.download(stream.upload(values)), values)


@pytest.mark.parametrize("size", [4, 1 << 19])
async def test_the_caller_may_change_its_copy_at_once(aio_executor, size):
    stream, value = aio_executor.create_stream(), np.ones(size)
    uploaded = stream.upload(value)
    value[:] = 0
    doubled = stream.run("add", uploaded, uploaded)
    uploaded.free()  # Before the asyncio client has sent a byte of it.
    assert (await stream.download(doubled) == 2).all()


def test_a_large_upload_does_not_wait_for_its_streams_earlier_work(stream):
    gate = Gate(stream)
    total = stream.run("sum", stream.upload(np.ones(1 << 19)))
    gate.open()
    assert stream.download(total) == 1 << 19


@pytest.mark.parametrize("side", [3, 600])
def test_download_into_out(stream, side):
    value = np.arange(side * side, dtype=np.float64).reshape(side, side)
    uploaded = stream.upload(value)
    for out in (np.zeros_like(value), np.zeros_like(value).T, np.zeros_like(value, ">f8")):
        assert stream.download(uploaded, out=out) is out
        np.testing.assert_array_equal(out, value)
    for out in (
        np.zeros(side * side),
        np.zeros_like(value, "f4"),
        np.broadcast_to(0.0, value.shape),
    ):
        with pytest.raises(deviced.InvalidArgument, match="out"):
            stream.download(uploaded, out=out)


def test_an_array_says_what_it_is(stream):
    x = stream.upload(np.ones((2, 3), np.float32))
    assert (x.shape, x.dtype, x.ndim, x.size, x.nbytes) == ((2, 3), np.float32, 2, 6, 24)
    assert repr(x) == "<Array float32[2,3] on CPU:0>"
    assert copy.copy(x) is copy.deepcopy(x) is x
    for silent_download in (np.cbrt, np.median, bool, pickle.dumps):
        with pytest.raises(TypeError):
            silent_download(x)
    with pytest.raises(deviced.InvalidArgument, match="on a device already"):
        stream.upload([x, x])
    x.free()
    with pytest.raises(deviced.FailedPrecondition, match="array has been freed"):
        stream.run("add", x, 1)


def test_an_array_of_another_executor_or_client_is_refused(address, client, stream):
    x = stream.upload([1])
    with pytest.raises(deviced.InvalidArgument, match="copy_from"):
        client.get_or_create_executor("cpu:1").create_stream().run("add", x, 1)
    with deviced.connect(address) as other:
        foreign = other.get_or_create_executor("cpu:0").create_stream()
        with pytest.raises(deviced.InvalidArgument, match="another client"):
            foreign.download(x)
        assert foreign.download(foreign.copy_from(x)) == [1]


@pytest.mark.parametrize("size", [6, 1 << 20])
def test_bfloat16_is_stored_moved_and_converted_but_not_computed_on(stream, size):
    wide = np.random.default_rng(0).normal(size=(size // 2, 2)).astype(np.float32)
    narrow = wide.astype(ml_dtypes.bfloat16)
    stored = stream.upload(narrow)
    assert_same(stream.download(stream.run("permute_dims", stored)), narrow.T)
    assert_same(stream.download(stream.run("astype", wide, dtype="bfloat16")), narrow)
    assert_same(stream.download(stream.run("astype", stored, dtype="f4")), narrow.astype("f4"))
    for op, operands, attributes in [
        ("add", [stored, 1], {}),
        ("sum", [wide], {"dtype": "bfloat16"}),
    ]:
        with pytest.raises(deviced.InvalidArgument, match="convert it with astype"):
            stream.run(op, *operands, **attributes)


@pytest.mark.parametrize("size", [0, 5, 3 << 20])
def test_progress_adds_up_to_the_size(stream, size):
    up, down = [], []
    stream.download(
        stream.upload(np.ones(size, np.uint8), progress=up.append), progress=down.append
    )
    assert sum(up) == sum(down) == size


@given(st.binary(max_size=20) | st.sampled_from([127, 128, 16383, 16384, 1 << 21]).map(bytes))
def test_chunks_are_plain_protobuf(data):
    for codec, kind in [(chunks.UPLOAD, UploadRequest), (chunks.DOWNLOAD, DownloadResponse)]:
        assert kind.FromString(codec.wrap(data)).data == data
        assert (codec.unwrap(kind(data=data).SerializeToString()) or b"") == data
        assert codec.unwrap(codec.wrap(data) + codec.wrap(b"later")) is None


async def test_freeing_spares_downloads_under_way_and_cancelled_ones_keep_nothing(aio_executor):
    stream = aio_executor.create_stream()
    x = stream.upload(np.ones(1 << 19))
    downloads = [asyncio.create_task(stream.download(x)) for _ in range(8)]
    await asyncio.sleep(0)
    x.free()
    await aio_executor.stats()
    assert all(each.all() for each in await asyncio.gather(*downloads))
    cancelled = asyncio.create_task(stream.download(stream.run("ones", shape=1 << 19)))
    await asyncio.sleep(0)
    cancelled.cancel()

    async def is_empty():
        return await aio_executor.memory_in_use() == 0

    await until(is_empty)


def test_a_progress_callback_that_raises_harms_no_stream(stream):
    with pytest.raises(ZeroDivisionError):
        stream.upload(np.ones(1 << 20), progress=lambda _: 1 / 0)
    stream.sync()
