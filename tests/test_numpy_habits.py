"""NumPy code gives NumPy's results on Arrays and on tracers, or says what it cannot do."""

import asyncio
import contextlib
import gc
import re
import threading

import numpy as np
import pytest
import scipy.special

import deviced
from deviced.habits.functions import FUNCTIONS
from support.oracle import assert_same, downloaded, in_numpy
from support.processes import wait_until
from support.work import Gate

GENERATOR = np.random.default_rng(0)
NAMES = {
    "x": GENERATOR.normal(size=(4, 6)).astype("float32"),
    "c": GENERATOR.normal(size=(2, 3, 4)),
    "v": GENERATOR.normal(size=6).astype("float32"),
    "i": np.array([[3, -1], [0, 2]]),
}
HOST = np.arange(6.0)

EXPRESSIONS = """
x + v; 2 - x; x * 0.5; 1 / x; x // 0.3; x % 2; x ** 2; 2 ** x; -x; +x; abs(x); divmod(i, 2)
i & 1; i | i; 3 ^ i; ~i; i << 2; 64 >> abs(i); (x > 0) ** 2; np.power(x > 0, 2); np.divmod(7, i)
x < v; x <= 0; x > 0; 0 >= x; x == x; x != v; x @ v; v @ x.T; HOST + x; HOST @ x.T; x * [2] * 6
divmod(7, i); x.astype(dtype=int); np.squeeze(a=x[:1]); np.moveaxis(a=c, source=0, destination=1)
np.float32(2) * x; np.float64(2) * x; x + np.int8(1); i + True; x * 1j
np.exp(x); np.maximum(x, 0); np.arctan2(x, v); np.abs(i); np.mod(i, 3); np.true_divide(i, 2)
np.radians(x); np.rad2deg(i); np.fabs(i); np.rint(x); np.exp2(x); np.vecdot(x, v)
np.fmax(np.sqrt(x), v); np.fmin(v, np.sqrt(x)); np.subtract.outer(v, HOST); np.add.reduce(x)
np.maximum.reduce(x, axis=1, keepdims=True); np.multiply.accumulate(v); np.logical_or.reduce(i)
x.T; c.mT; x.real; (x * 1j).imag; (x * 1j).conj(); x.conjugate(); np.real(x); np.imag(x)
x.reshape(2, -1); x.reshape((3, 8)); np.reshape(c, -1); c.transpose(1, 0, 2); c.transpose((2, 0, 1))
x.ravel(); x.T.flatten(); x.copy(); np.copy(x); x[:1].squeeze(); np.squeeze(c[:1, :1], 0)
np.expand_dims(x, (0, -1)); np.atleast_1d(x[0, 0]); np.atleast_2d(v); c.swapaxes(0, 2)
np.moveaxis(c, 0, -1); np.transpose(c); np.matrix_transpose(c); np.swapaxes(c, 0, 1); np.ravel(c)
np.broadcast_to(v, (2, 6)); np.broadcast_arrays(v, x); np.flip(c, 1); np.flipud(x); np.fliplr(x)
x.astype(int); np.astype(i, "f4"); x.astype("f4", copy=False)
x.round(1); np.around(x); np.round(x, 2)
x.clip(0, 1); np.clip(x, min=0); np.clip(x, None, v); np.where(x > 0, x, 0); np.where(HOST, 1, x)
np.nan_to_num(np.log(x)); np.nan_to_num(1 / (x * 0), posinf=7); np.nan_to_num(i)
x.sum(); x.sum(0); np.sum(c, (0, 2), keepdims=True); i.sum(dtype="f4"); x.prod(1); np.prod(i)
x.mean(-1); np.mean(i); x.var(); np.var(x, 0, ddof=1); x.std(1); np.std(x, correction=1)
x[:0].var(0); x[:0].std(0, ddof=-1)
x.max(); np.max(x, 1); np.amax(x); x.min(0); np.min(i); np.amin(x, 0); np.ptp(x, 1)
x.argmax(); np.argmax(x, 1); x.argmin(0); np.argmin(v); i.all(); np.all(i, 0); i.any(); np.any(i)
np.count_nonzero(i, axis=0); x.cumsum(); np.cumsum(x, 1); x.cumprod(0); np.cumprod(v)
np.cumulative_sum(v, include_initial=True)
np.cumulative_prod(x, axis=1); np.diff(x, 2); np.diff(x > 0, axis=0)
np.sort(x); np.sort(x, None); x.argsort(0); np.argsort(v, kind="stable")
np.dot(x, v); x.dot(x.T); np.dot(2, x); np.dot(x.T[:3, :3], c); np.inner(x, x); np.outer(v, HOST)
np.tensordot(c, x, 1); np.tensordot(c, c, ([0, 2], [0, 2])); np.matmul(c, x)
np.linalg.matmul(c, x); x.sum(0, None, None, 1); np.max(a=x, axis=0, out=None); np.stack(arrays=[v])
np.linalg.norm(x); np.linalg.norm(x, axis=1, keepdims=True)
np.linalg.norm(i[0], 1); np.linalg.norm(x, np.inf, 0)
np.fft.fft(x); np.fft.ifft(x, 4, 0); np.fft.rfft(v)
np.fft.irfft(x); np.fft.hfft(v); np.fft.ihfft(v)
np.fft.fft2(c); np.fft.ifft2(c); np.fft.rfft2(c); np.fft.irfft2(c)
np.fft.fftshift(x); np.fft.ifftshift(x, 1)
np.fft.fftn(c); np.fft.ifftn(c, axes=(0,)); np.fft.rfftn(c, norm="ortho"); np.fft.irfftn(c)
np.zeros_like(x); np.ones_like(x, int); np.empty_like(x) * 0
np.full_like(i, 2.5); np.full_like(x, v[0], shape=3)
np.tril(x); np.triu(c, 1); np.tril(v, -1)
np.concatenate([x, x], 1); np.concatenate((v, HOST, [1])); np.stack([v, v], -1); np.vstack([x, v])
np.hstack([v, 1]); np.hstack((x, x)); np.column_stack([v, x.T]); np.stack(x); np.sum([1] * x[0])
np.split(x, 2, -1); np.split(v, [1, 4]); np.array_split(v, 4); np.unstack(c, axis=1); list(i); [*v]
np.roll(x, 2); np.roll(x, (1, -1), (0, 1)); np.tile(v, (2, 2)); np.tile(x, 2)
np.repeat(x, 2, 0); v.repeat([1, 0, 2, 1, 1, 3])
np.pad(x, 1); np.pad(v, (0, 2), constant_values=(1, 9)); np.pad(x, ((1, 0), (2, 2)), "reflect")
np.take(x, i, 1); x.take(5); np.take(x, [0, 1]); np.take_along_axis(x, x.argsort(1), 1)
x[1]; x[-1, 2]; x[1:, ::-2]; x[..., None]; x[None, :, 0]; c[..., 1]; x[()]; x[:0]; x[np.int64(1)]
x[i]; x[:, i]; x[[0, 2]]; x[[0, 1], [2, 3]]; x[np.arange(2), i[1]]; c[0, :, i]
c[..., i]; c[:, 1, i]; c[None, 1, ..., i[0]]
x * np.shape(x)[0] * np.ndim(x) * np.size(x) * len(x)
x.astype(np.result_type(x, 1.0, i)); x * np.iscomplexobj(x) * np.isrealobj(x)
"""
CASES = [each.strip() for each in re.split("[;\n]", EXPRESSIONS) if each.strip()]


def as_function(expression):
    return eval(f"lambda {', '.join(NAMES)}: {expression}", {"np": np, "HOST": HOST})


@pytest.mark.parametrize("expression", CASES)
def test_as_in_numpy(whole_host, fused, expression):
    function = as_function(expression)
    expected = in_numpy(function, *NAMES.values())
    if "empty_like" in expression:
        expected = np.zeros_like(expected)
    with whole_host.create_stream() as stream:
        eager = function(*map(stream.upload, NAMES.values()))
    assert all(
        type(x) is deviced.Array for x in (eager if isinstance(eager, tuple | list) else [eager])
    )
    assert_same(downloaded(eager), expected, rtol=1e-5)
    assert_same(fused(function, *NAMES.values()), expected, rtol=1e-5)


def test_every_function_is_tried():
    tried = {eval(each) for each in re.findall(r"\b(np\.[\w.]+)\(", EXPRESSIONS)}
    assert [each.__name__ for each in FUNCTIONS if each not in tried] == []


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (np.median, "numpy.median"),
        (np.linalg.inv, "numpy.linalg.inv"),
        (np.cbrt, "cbrt"),
        (scipy.special.gamma, "gamma"),
        (lambda x: np.add.at(x, [0], 1), "add.at"),
        (lambda x: np.sum(x, where=True), "numpy.sum"),
        (lambda x: x.sum(0, axis=1), "too many arguments"),
        (lambda x: x.max(0, x[0]), "out= in numpy.max"),
        (lambda x: x.reshape(-1, order="F"), "numpy.reshape"),
        (lambda x: np.where(x), "numpy.where"),
        (lambda x: np.exp(x, where=True), "where= in exp"),
        (lambda x: np.zeros((4, 6)).__iadd__(x), "add into a NumPy array"),
        (lambda x: x[x > 0], "mask"),
        (lambda x: x[: x.argmax()], "slice"),
        (lambda x: np.roll(x, x.argmax()), "roll"),
        (lambda x: np.pad(x, x.argmax()), "pad"),
        (lambda x: x.flatten("F"), "numpy.ravel"),
        (lambda x: x.__setitem__(0, 1), "assigning"),
        (lambda x: np.linalg.norm(x, "nuc"), "ord='nuc'"),
        (lambda x: x + np.ma.array(HOST), "masked"),
    ],
)
def test_what_is_not_supported_is_named_and_nothing_is_downloaded(whole_host, function, named):
    stream = whole_host.create_stream()
    gate = Gate(stream)  # A download would wait for ever.
    x = stream.run("add", NAMES["x"], gate.array)
    for attempt in (lambda: function(x), lambda: deviced.trace(function, x)):
        with pytest.raises(deviced.Unimplemented, match=re.escape(named)) as raised:
            attempt()
        assert isinstance(raised.value, TypeError)
    gate.open()


def test_indices_are_checked_on_each_axis(stream):
    x = stream.upload(np.zeros((3, 3)))
    with pytest.raises(deviced.InvalidArgument, match="out of bounds"):
        x[3]
    with pytest.raises(deviced.InvalidArgument, match="index 3 is out of bounds"):
        np.asarray(x[[0], [3]])


@pytest.mark.parametrize("call", ["np.swapaxes(x, 0, 5)", "np.split(x, 3)", "np.roll(x, 1, 5)"])
def test_a_wrong_axis_or_size_is_an_invalid_argument(call):
    with pytest.raises(deviced.InvalidArgument, match=call[3:7]):
        deviced.trace(as_function(call), *NAMES.values())


@pytest.mark.parametrize("ufunc", [np.fabs, np.radians, np.rad2deg])
def test_a_ufunc_of_real_numbers_refuses_complex_ones(ufunc):
    with pytest.raises(deviced.InvalidArgument, match=f"{ufunc.__name__} does not take complex64"):
        deviced.trace(ufunc, deviced.Spec(3, "complex64"))


def test_in_place_operators_leave_other_names_alone_and_keep_the_type(stream):
    original = total = stream.upload(np.ones(2, "float32"))
    total += np.ones(2, "float64")
    assert_same(downloaded([original, total]), [np.ones(2, "float32"), np.full(2, 2, "float32")])
    with pytest.raises(deviced.InvalidArgument, match="cannot be written"):
        total *= 1j


def test_operators_queue_on_the_innermost_block_s_stream(client, executor):
    x = executor.create_stream().upload([1.0])
    elsewhere = client.get_or_create_executor("cpu:1")
    with executor.create_stream() as outer:
        with outer.sub_stream() as inner, elsewhere.create_stream():
            gate = Gate(inner)
            held = x + 1
        free = x + 2
        assert np.asarray(free) == 3
        with pytest.raises(deviced.DeadlineExceeded):
            outer.download(held, timeout=0.05)
        gate.open()
    assert np.asarray(held) == 2
    assert np.asarray(held * 2) == 4  # Outside any block.


def test_a_failed_default_stream_is_replaced_and_spares_other_threads(stream):
    x = stream.upload([1.0, 2.0])
    bad, results = x[[7]], []
    other = threading.Thread(target=lambda: results.append(np.asarray(x * 2)))
    other.start()
    other.join()
    with pytest.raises(deviced.InvalidArgument):
        np.asarray(bad)
    assert_same([*results, np.asarray(x + 1)], [[2.0, 4.0], [2.0, 3.0]])


def test_the_default_stream_does_not_keep_a_dropped_client(address, client):
    gc.disable()
    try:
        other = deviced.connect(address, name="dropped")
        x = other.get_or_create_executor("cpu:0").create_stream().upload([1.0])
        assert np.asarray(x + 1) == 2
        del other, x
        wait_until(lambda: "dropped" not in [each.name for each in client.list_clients()])
    finally:
        gc.enable()


@pytest.mark.parametrize("has_block", [True, False])
async def test_each_task_has_its_own_current_stream(aio_executor, has_block):
    x = aio_executor.create_stream().upload([1.0, 2.0])

    async def work(index):
        stream = aio_executor.create_stream()
        async with stream if has_block else contextlib.nullcontext():
            await asyncio.sleep(0)
            picked = x[[index]]
            await asyncio.sleep(0)
            return await stream.download(np.exp(picked * 0) + index)

    good, bad = await asyncio.gather(work(1), work(9), return_exceptions=True)
    assert (good, type(bad)) == (2, deviced.InvalidArgument)
    with pytest.raises(TypeError, match="block the event loop"):
        np.asarray(x + 1)


def test_arrays_stay_hashable_and_are_no_numbers(stream):
    x = stream.upload(1.0)
    assert {x: 1}[x] == 1
    assert (x == None) is False  # noqa: E711
    for convert in (bool, float, int):
        with pytest.raises(TypeError, match="download"):
            convert(x)
