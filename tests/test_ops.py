"""Every op through a real server, with NumPy in this process as the oracle."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import deviced
from deviced.common.graph import Graph
from deviced.common.ops import OPS, Placement
from deviced.common.ops.table import Definition, Plan
from deviced.v1.device_pb2 import Device
from deviced_server.backends.accelerator.driver import AcceleratorDriver
from deviced_server.executor.compiler import compile_graph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()]  # noqa: SIM905
UFUNCS = {n: getattr(np, n) for n in OPS if isinstance(getattr(np, n, None), np.ufunc)}
del UFUNCS["matmul"]
UNARY = [name for name, ufunc in UFUNCS.items() if ufunc.nin == 1] + ["real", "imag", "round"]
BINARY = [name for name, ufunc in UFUNCS.items() if ufunc.nin == 2]
REDUCTIONS = ["all", "any", "count_nonzero", "max", "min", "mean", "prod", "sum", "std", "var"]
FFTS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
FFTNS = ["fftn", "ifftn", "rfftn", "irfftn"]

dtypes = st.sampled_from(DTYPES)
shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
arrays = hnp.arrays(dtypes, shapes)
axes = st.integers(-3, 3)
axis_sets = st.none() | axes | st.lists(axes, max_size=2).map(tuple)
scalars = (
    st.booleans()
    | st.sampled_from([0, -1, 3, 200, 70_000, 2**63 - 1, -(2**63)])
    | st.floats()
    | st.sampled_from([1j, 2 - 0.5j])
)


@pytest.fixture
def agrees(executor):
    def check(oracle, name, *operands, close=False, **attributes):
        """The device gives NumPy's shape, type and values, or refuses what NumPy refuses."""
        stream = executor.create_stream()
        try:
            expected = np.asarray(oracle(*operands, **attributes))
        except (TypeError, ValueError, IndexError, ArithmeticError):
            with pytest.raises(deviced.InvalidArgument):
                stream.download(stream.run(name, *operands, **attributes))
            return
        result = stream.run(name, *operands, **attributes)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if close:
            # NumPy scales a float16 signal in float16.
            tolerance = (
                2e-3 if operands[0].dtype == np.float16 else 100 * np.finfo(expected.dtype).eps
            )
            np.testing.assert_allclose(stream.download(result), expected, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(stream.download(result), expected, strict=True)

    return check


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        return np.array([0, 1, 2, 7, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    values = np.array([0, -0.0, 0.5, -2.5, np.inf, -np.inf, np.nan, np.finfo(dtype).max], dtype)
    return values + 1j * values[::-1].real.clip(-1, 1) if dtype.kind == "c" else values


def test_the_standards_elementwise_functions_are_all_there():
    standard = """
        abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
        bitwise_invert bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh
        divide equal exp expm1 floor floor_divide greater greater_equal hypot imag isfinite isinf
        isnan less less_equal log log1p log2 log10 logaddexp logical_and logical_not logical_or
        logical_xor maximum minimum multiply negative nextafter not_equal positive pow real
        reciprocal remainder round sign signbit sin sinh square sqrt subtract tan tanh trunc
    """
    assert set(standard.split()) <= {*UNARY, *BINARY, "clip"}


@pytest.mark.parametrize("name", UNARY)
def test_unary_on_every_type(agrees, name):
    for dtype in DTYPES:
        agrees(getattr(np, name), name, edge_values(dtype))


@pytest.mark.parametrize("name", BINARY)
def test_binary_on_every_type_with_broadcasting(agrees, name):
    for dtype, other in [*zip(DTYPES, DTYPES), *zip(DTYPES, DTYPES[::-1])]:  # noqa: B905
        agrees(getattr(np, name), name, edge_values(dtype)[:, None], edge_values(other))


@settings(max_examples=400)
@given(st.sampled_from(BINARY), dtypes, scalars, st.booleans())
def test_python_scalars_promote_as_in_numpy(agrees, name, dtype, scalar, swap):
    agrees(getattr(np, name), name, *[edge_values(dtype), scalar][:: -1 if swap else 1])


def test_scalar_corners(agrees):
    small = np.ones(2, np.float32)
    for scalar in (np.float64(2), np.int8(3), np.array(2.0), 2**64 - 1):
        agrees(np.add, "add", small, scalar)
    agrees(np.add, "add", np.ones(2, np.uint64), 2**63)
    agrees(np.add, "add", 1, 2.5)


@given(arrays, arrays | scalars, arrays | scalars)
def test_where(agrees, condition, x, y):
    agrees(np.where, "where", condition, x, y)


@pytest.mark.parametrize("bounds", [{}, {"min": 1}, {"max": 2.5}, {"min": np.ones(1), "max": 300}])
def test_clip(agrees, bounds):
    for dtype in ("int8", "float32"):
        agrees(np.clip, "clip", np.arange(5, dtype=dtype), **bounds)


def test_astype_between_all_types(agrees):
    for source in DTYPES:
        for dtype in DTYPES:
            x = np.array([0, 1, 2.75, 100]).astype(source)
            agrees(lambda x, dtype: x.astype(dtype), "astype", x, dtype=dtype)


@settings(max_examples=400)
@given(st.sampled_from(REDUCTIONS), arrays.filter(np.ndim), axis_sets, st.booleans())
def test_reductions(agrees, name, x, axis, keepdims):
    agrees(getattr(np, name), name, x, axis=axis, keepdims=keepdims)


def test_reduction_options(agrees):
    agrees(np.mean, "mean", np.full(5000, 100, np.float16))  # Its sum overflows float16.
    agrees(np.sum, "sum", np.full(300, 100, np.int8), dtype="int8")
    agrees(np.var, "var", np.arange(5.0), correction=1)
    agrees(np.sum, "sum", np.array(3))
    agrees(np.round, "round", np.array([1.234, 15.5]), decimals=-1)


@given(
    st.sampled_from(["argmin", "argmax"]), arrays.filter(np.ndim), st.none() | axes, st.booleans()
)
def test_positions(agrees, name, x, axis, keepdims):
    agrees(getattr(np, name), name, x, axis=axis, keepdims=keepdims)


@given(
    st.sampled_from(["cumulative_sum", "cumulative_prod"]), arrays, st.none() | axes, st.booleans()
)
def test_scans(agrees, name, x, axis, initial):
    agrees(getattr(np, name), name, x, axis=axis, include_initial=initial)


def stable_order(x, axis, descending):
    """By Python's own stable sort, with NaN last."""

    def order(row):
        def key(i):
            return (1, 0) if row[i] != row[i] else (0, row[i])

        return np.array(sorted(range(len(row)), key=key, reverse=descending))

    return np.apply_along_axis(order, axis, x)


with_ties = hnp.arrays(
    "float32",
    hnp.array_shapes(max_dims=3, max_side=6),
    elements=st.sampled_from([0, 1, 2, -3, 0.5, np.inf, np.nan]),
) | hnp.arrays(st.sampled_from(["?", "u1", "i8"]), hnp.array_shapes(max_dims=2, max_side=20))


@settings(max_examples=300)
@given(with_ties, st.booleans(), st.data())
def test_sort_argsort_and_top_k(stream, x, descending, data):
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    k = data.draw(st.integers(0, x.shape[axis]))
    order = stable_order(x, axis, descending)
    top = np.take(order, range(k), axis)
    results = [
        stream.run("argsort", x, axis=axis, descending=descending),
        stream.run("sort", x, axis=axis, descending=descending),
        *stream.run("top_k", x, k=k, axis=axis, mode="largest" if descending else "smallest"),
    ]
    expected = [order, np.take_along_axis(x, order, axis), np.take_along_axis(x, top, axis), top]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(stream.download(result), wanted, strict=True)


@settings(max_examples=200)
@given(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0), dtypes, dtypes)
def test_batched_matmul(agrees, shapes, left, right):
    a, b = (
        np.arange(np.prod(shape, dtype=int)).reshape(shape) % 5 for shape in shapes.input_shapes
    )
    agrees(np.matmul, "matmul", a.astype(left), b.astype(right))


@given(shapes, st.none() | dtypes, st.sampled_from([True, 3, -1, 300, 2.5, np.float32(1.5)]))
def test_constant_arrays(agrees, shape, dtype, value):
    agrees(np.zeros, "zeros", shape=shape, dtype=dtype)
    agrees(np.zeros, "empty", shape=shape, dtype=dtype)
    agrees(np.ones, "ones", shape=shape, dtype=dtype)
    agrees(np.full, "full", shape=shape, fill_value=value, dtype=dtype)


bounds = st.integers(-20, 20) | st.integers(-200, 200).map(lambda tenths: tenths / 10)


@settings(max_examples=200)
@given(bounds, bounds, bounds, st.sampled_from([None, "float32", "int32", "uint8"]))
def test_arange(agrees, start, stop, step, dtype):
    agrees(np.arange, "arange", start=start, stop=stop, step=step, dtype=dtype)


@given(bounds, bounds, st.integers(-1, 5), st.integers(-3, 3), st.booleans())
def test_linspace_and_eye(agrees, start, stop, count, k, endpoint):
    agrees(np.linspace, "linspace", start=start, stop=stop, num=count, endpoint=endpoint)
    agrees(lambda n_rows, n_cols, k: np.eye(n_rows, n_cols, k), "eye", n_rows=count, n_cols=3, k=k)


@given(arrays, st.lists(st.integers(-1, 4), max_size=3).map(tuple), axes, st.data())
def test_rearranging(agrees, x, shape, axis, data):
    agrees(lambda x, shape: x.reshape(shape), "reshape", x, shape=shape)
    agrees(np.broadcast_to, "broadcast_to", x, shape=(*shape, *x.shape))
    agrees(np.permute_dims, "permute_dims", x, axes=data.draw(st.permutations(range(x.ndim))))
    agrees(np.expand_dims, "expand_dims", x, axis=axis)
    agrees(np.squeeze, "squeeze", x, axis=(axis,))
    agrees(np.flip, "flip", x, axis=axis)


@settings(max_examples=300)
@given(shapes, st.data())
def test_slicing(agrees, shape, data):
    x = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    wild = st.builds(slice, *[st.none() | st.integers(-6, 6)] * 3) | st.integers(-5, 5)
    key = data.draw(hnp.basic_indices(shape, allow_newaxis=True) | st.lists(wild).map(tuple))
    agrees(lambda x, key: x[key], "slice", x, key=key)


@given(shapes, st.lists(dtypes, min_size=1, max_size=3), axes, st.none() | arrays)
def test_joining(agrees, shape, types, axis, odd_one):
    parts = [np.full(shape, index, dtype) for index, dtype in enumerate(types)]
    parts += [] if odd_one is None else [odd_one]
    agrees(np.concat, "concat", parts, axis=axis)
    agrees(np.concat, "concat", parts, axis=None)
    agrees(np.stack, "stack", parts, axis=axis)


@given(
    hnp.arrays(dtypes, hnp.array_shapes(max_side=4)),
    hnp.arrays(st.sampled_from(["i1", "i8"]), shapes, elements=st.integers(-5, 4)),
    axes,
)
def test_take(agrees, x, indices, axis):
    agrees(np.take, "take", x, indices, axis=axis)


def test_take_does_not_wrap_a_huge_unsigned_index(stream):
    with pytest.raises(deviced.InvalidArgument, match=f"index {2**64 - 1} is out of bounds"):
        stream.download(stream.run("take", [1, 2], np.array([2**64 - 1], np.uint64)))


signals = st.builds(
    lambda shape, dtype: np.random.default_rng(0).uniform(0, 2, shape).astype(dtype),
    hnp.array_shapes(max_dims=3, max_side=7),
    dtypes,
)
norms = st.sampled_from([None, "ortho", "forward"])


@settings(max_examples=300)
@given(st.sampled_from(FFTS), signals, st.none() | st.integers(0, 9), axes, norms)
def test_fft_along_one_axis(agrees, name, x, n, axis, norm):
    agrees(getattr(np.fft, name), name, x, n=n, axis=axis, norm=norm, close=True)


@settings(max_examples=200)
@given(st.sampled_from(FFTNS), signals, st.data())
def test_fft_along_several_axes(agrees, name, x, data):
    axes = data.draw(st.lists(st.integers(0, x.ndim - 1), min_size=1, unique=True))
    s = data.draw(st.none() | st.tuples(*[st.integers(1, 6)] * len(axes)))
    agrees(getattr(np.fft, name), name, x, s=s, axes=axes, close=True)
    agrees(np.fft.fftshift, "fftshift", x, axes=axes)
    agrees(np.fft.ifftshift, "ifftshift", x)


@pytest.mark.parametrize("name", ["add", "matmul", "real", "sort", "sum", "flip"])
def test_results_in_pooled_memory_stay_intact(executor, stream, name):
    """A result that was a view of its operand would change when that block is used again."""
    x = np.random.default_rng(1).integers(0, 9, (300, 300)).astype(np.float64)
    operands = [x, x] if name in ("add", "matmul") else [x]
    result = stream.run(name, *operands)
    reshaped = stream.run("reshape", stream.run("add", x, 0), shape=-1)
    for _ in range(4):
        executor.stats()
        stream.run("full", -1.0, shape=x.shape)
    np.testing.assert_array_equal(stream.download(result), getattr(np, name)(*operands))
    np.testing.assert_array_equal(stream.download(reshaped), x.ravel())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (("matmull", [1]), "did you mean 'matmul'"),
        (("add", [1, 2], [1, 2, 3]), r"add\(int64\[2\], int64\[3\]\).*broadcast"),
        (("add", [1]), "missing a required argument"),
        (("add", np.ones(1, np.int8), 300), "300 out of bounds for int8"),
        (("add", [1.0], 10**30), "beyond 64 bits"),
        (("add", [1], "one"), "devices do not hold"),
        (("add", [1], None), "unsupported operand"),
        (("pow", [2], -1), "negative integer powers"),
        (("matmul", np.ones((2, 3)), np.ones((2, 3))), "inner sizes 3 and 2 differ"),
        (("reshape", [1], (1, 1)), "too many positional.*by keyword: shape="),
        (("abs", 2**63), "must fit int64"),
        (("round", [1.0], {"decimals": 2**31 - 1}), "not within"),
        (("sum", [1], {"axes": 0}), "unexpected keyword argument 'axes'"),
        (("sum", [1], {"axis": 1}), "axis 1 is out of bounds"),
        (("sum", [1], {"axis": 0.0}), "axis must be an integer"),
        (("sum", 1), "must be arrays"),
        (("top_k", [1], {"k": 2}), "k is 2"),
        (("zeros", {"shape": (2**40, 2**40)}), "too large"),
        (("slice", [1], {"key": [0]}), "use take"),
        ((7, [1], [1]), "not int"),
    ],
)
def test_a_mistake_raises_at_the_call_and_harms_nothing(stream, call, cause):
    attributes = call[-1] if isinstance(call[-1], dict) else {}
    run = functools.partial(stream.run, **attributes)
    with pytest.raises(deviced.InvalidArgument, match=cause):
        run(*call[: -1 if attributes else None])
    stream.sync()


def test_an_accelerator_names_an_op_that_only_the_host_has(monkeypatch):
    """No such op is built in, so this compiles in this process, and touches no device."""
    opencl = pytest.importorskip("deviced_server.backends.opencl.platform")
    monkeypatch.setitem(OPS, "novel", Definition(lambda x, /: Plan((x,), np.cbrt, Placement.OUT)))
    sizes = ["core_count", "clock_hz", "memory_bandwidth", "vector_bytes", "max_block_threads"]
    device = Device(description={**dict.fromkeys(sizes, 256), "lacks": ["complex"]})
    driver = AcceleratorDriver(opencl.OpenClPlatform(device.description), device)
    graph = Graph.of_one(deviced.Op("novel", deviced.Spec(5, "float32")))
    program, code, _ = compile_graph(graph.proto.graph, device, driver, explains=False)
    with pytest.raises(deviced.Unimplemented, match=r"no kernel for novel\(float32\[5\]\)"):
        driver.load(program, code)


def test_an_empty_result_takes_no_time_however_long_its_other_axes(stream):
    empty = stream.run("zeros", shape=(2**40, 0, 0))
    assert stream.download(stream.run("matmul", empty, empty)).shape == (2**40, 0, 0)


def test_any_kinds_of_operands_give_an_op_or_a_clear_error():
    kinds = [type(None), bool, int, complex, deviced.Spec(2, "float32"), deviced.Spec((), "bool")]
    refusals = set()
    for name, operands in itertools.product(OPS, itertools.product(kinds, repeat=2)):
        try:
            deviced.Op(name, *operands)
        except deviced.InvalidArgument as error:
            refusals.add(str(error))
    assert any(x.startswith("hypot") and "None is no number" in x for x in refusals)
