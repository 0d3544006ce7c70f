"""Generated kernels give NumPy's results."""

import itertools
import math

import numpy as np
import pytest

import deviced
from deviced.common.ops import OPS
from support.oracle import assert_same, in_numpy, ulps
from support.random_graphs import random_function

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
UFUNCS = [
    ufunc
    for name in OPS
    if isinstance(ufunc := getattr(np, name, None), np.ufunc) and not ufunc.signature
]
INEXACT = """
    arccos arccosh arcsin arcsinh arctan arctan2 arctanh cos cosh exp expm1 hypot log log1p log2
    log10 power sin sinh tan tanh
"""


def awkward(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        near = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, -1, -2, -7]
        ends = [info.min, info.min + 1, info.max - 1, info.max]
        return np.array([each for each in near + ends if each >= info.min], dtype)
    info = np.finfo(dtype)
    ends = [info.smallest_subnormal, info.tiny, info.eps, info.max, np.inf]
    positive = in_numpy(
        np.array, [0, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 88.5, 700, 1e6, 2**31, *ends], dtype
    )
    return np.concatenate([positive, -positive, [dtype.type("nan")]])


def pairs(first, second):
    return [each.ravel() for each in np.meshgrid(awkward(first), awkward(second))]


def those_that_numpy_takes(functions, *operands):
    taken = {}
    for name, function in functions.items():
        try:
            taken[name] = function, in_numpy(function, *operands)
        except (TypeError, ValueError, OverflowError):
            continue
    return taken


def assert_all_same(fused, functions, *operands):
    """One graph holds them all."""
    taken = those_that_numpy_takes(functions, *operands)
    assert taken
    found = fused(lambda *given: {n: f(*given) for n, (f, _) in taken.items()}, *operands)
    for name, (_, expected) in taken.items():
        try:
            if name == "logaddexp":  # Near 0 its two terms cancel, in NumPy too.
                eps = np.finfo(expected.dtype).eps
                np.testing.assert_allclose(found[name], expected, rtol=4 * eps, atol=eps)
                continue
            assert_same(found[name], expected, within_ulps=4 * (name.split()[0] in INEXACT.split()))
        except AssertionError as difference:
            raise AssertionError(f"{name}: {difference}") from None


@pytest.mark.parametrize("dtype", [*DTYPES, "float16"])
def test_every_ufunc_on_awkward_values(fused, dtype):
    functions = {f.__name__: (lambda *xs, f=f: f(*xs[: f.nin])) for f in [*UFUNCS, np.rint]}
    assert_all_same(fused, functions, *pairs(dtype, dtype))


@pytest.mark.parametrize(
    ("first", "second"),
    [("int8", "uint8"), ("int64", "uint64"), ("bool", "int16"), ("int32", "float32"), FLOATS],
)
def test_mixed_types_promote(fused, first, second):
    assert_all_same(fused, {f.__name__: f for f in UFUNCS if f.nin == 2}, *pairs(first, second))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float32"])
@pytest.mark.parametrize("is_fixed", [True, False], ids=["literal", "given at each run"])
@pytest.mark.parametrize("number", [0, -1, 3, 300, 0.5, -0.0, True])
def test_python_numbers_take_the_array_s_precision(fused, dtype, is_fixed, number):
    chosen = [
        np.remainder,
        np.add,
        np.divide,
        np.floor_divide,
        np.less,
        np.equal,
        np.logical_and,
        np.power,
    ]
    calls = {f.__name__: f for f in [*chosen, np.maximum, np.right_shift]}
    calls["subtract from"] = lambda x, n: n - x
    calls["clip"] = lambda x, n: np.clip(x, None, n)
    calls["where"] = lambda x, n: np.where(x > 1, x, n)
    if is_fixed:
        calls = {name: (lambda x, _, f=f: f(x, number)) for name, f in calls.items()}
    assert_all_same(fused, calls, awkward(dtype), number)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_no_single_divisor_or_shift_traps(fused, dtype):
    """One number throughout takes other code than an array does, and a constant other again."""
    x, calls = awkward(dtype), {}
    for n in np.flatnonzero(np.isin(x, [0, -1, np.iinfo(dtype).bits])):
        for f in (np.floor_divide, np.remainder, np.left_shift, np.right_shift):
            calls[f"{f.__name__} by a constant {x[n]}"] = lambda a, f=f, n=n: f(a, x[n])
            calls[f"{f.__name__} by an element {x[n]}"] = lambda a, f=f, n=n: f(a, a[n])
            calls[f"{f.__name__} of one by {x[n]}"] = lambda a, f=f, n=n: f(a.min(), a[n])
    assert_all_same(fused, calls, x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_with_fixed_exponents(fused, dtype):
    exponents = [0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 2.0, 1.5]
    powers = {f"power {each}": (lambda x, each=each: x**each) for each in exponents}
    assert_all_same(fused, powers, awkward(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_conversion(fused, device, dtype):
    conversions = {each: (lambda x, each=each: x.astype(each)) for each in [*DTYPES, "float16"]}
    x = awkward(dtype)
    if x.dtype.kind == "f" and device != "cpu:0":  # Beyond the integers, NumPy's is the CPU's.
        x = x[(x > -1) & (x < 128)]
    assert_all_same(fused, conversions, x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_clip_and_where_keep_nan_and_the_signs_of_zeros(fused, dtype):
    calls = {
        "clip by arrays": lambda a, b: np.clip(a, b, 2 * b),
        "clip by numbers": lambda a, b: np.clip(a, 0, 1),
        "clip by nan": lambda a, b: np.clip(a, math.nan, 1),
        "clip from below": lambda a, b: np.clip(a, 0, None),
        "where": lambda a, b: np.where(a, b, -0.0),
    }
    assert_all_same(fused, calls, *pairs(dtype, dtype))


def every_kind_of_float(dtype, count):
    """Bit patterns from the whole range, and more from where the functions do their work."""
    generator = np.random.default_rng(1)
    patterns = np.frombuffer(generator.bytes(count * np.dtype(dtype).itemsize), dtype)
    scales = generator.choice([1, 4, 100, 750, 270_000, 1e12], count)
    turns = (np.arange(1, 170_000) * (np.pi / 2)).astype(dtype)
    return np.concatenate(
        [patterns, (generator.uniform(-1, 1, count) * scales).astype(dtype), turns]
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", INEXACT.split())
def test_functions_are_within_4_ulp_over_their_range(fused, name, dtype):
    ufunc, x = getattr(np, name), every_kind_of_float(dtype, 100_000)
    operands = [x, np.roll(x, 1)][: ufunc.nin]
    wide = "float64" if dtype == "float32" else "longdouble"
    exact = in_numpy(lambda *given: ufunc(*(each.astype(wide) for each in given)), *operands)
    errors = ulps(fused(ufunc, *operands), exact)
    assert errors.max() <= 4, x[errors.argmax()]


def test_results_that_people_rely_on_are_exact(fused):
    for dtype in FLOATS:
        zero, powers = np.zeros(1, dtype), np.arange(-140, 120).astype(dtype)
        found = fused(lambda x: [np.exp(x), np.cos(x), np.log(x + 1), np.tanh(x + 30)], zero)
        assert [each.item() for each in found] == [1, 1, 0, 1]
        assert_same(fused(np.log2, 2**powers), powers)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4_000_037,), 0), ((9, 400_003), 1), ((1_000_003, 3), 0), ((1999, 2003), None)],
    ids=str,
)
def test_long_sums_are_as_accurate_as_numpy_s(fused, dtype, shape, axis):
    noise = np.random.default_rng(2).uniform(0, 1, shape).astype(dtype)
    for x in (noise, np.full(shape, 0.1, dtype)):
        rows = (
            x.reshape(1, -1) if axis is None else np.moveaxis(x, axis, -1).reshape(-1, shape[axis])
        )
        exact = np.array([math.fsum(row.tolist()) for row in rows])
        ours, numpy_s = (
            ulps(np.ravel(y), exact).max() for y in (fused(np.sum, x, axis=axis), x.sum(axis))
        )
        assert ours <= max(min(numpy_s, 6), 2.5)


def test_sums_keep_infinities_and_nan(fused):
    x = np.ones((4, 5000), "float32")
    x[0, 7], x[1, 4000], x[2, [3, 4999]], x[3] = np.inf, np.nan, [np.inf, -np.inf], -0.0
    functions = {name: (lambda x, name=name: getattr(x, name)(1)) for name in ("sum", "max", "min")}
    assert_all_same(fused, functions, x)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32", "float64"])
def test_every_reduction_over_every_set_of_axes(fused, dtype):
    x = np.random.default_rng(3).uniform(0, 2.4, (5, 37, 19)).astype(dtype)
    names = ["all", "any", "max", "min", "mean", "prod", "sum", "std", "var", "count_nonzero"]
    for axes in [(0,), (2,), (0, 2), (0, 1, 2), ()]:

        def reduce(x, axes=axes):
            return [getattr(np, each)(x, axis=axes) for each in names] + [x.var(axes, ddof=1)]

        assert_same(fused(reduce, x), in_numpy(reduce, x), rtol=1e-5)


def test_rows_of_every_short_length(fused):
    def normalise(*arrays):
        grown = [np.exp(x - x.max(-1, keepdims=True)) for x in arrays]
        return [each / each.sum(-1, keepdims=True) for each in grown]

    generator = np.random.default_rng(4)
    arrays = [generator.normal(size=(700, n)).astype("float32") for n in (*range(1, 19), 47, 65)]
    assert_same(fused(normalise, *arrays), normalise(*arrays), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "float64"])
def test_transposes(fused, dtype):
    generator = np.random.default_rng(5)
    arrays = [
        generator.integers(0, 99, shape).astype(dtype) for shape in [(16, 17, 70), (300, 2, 257)]
    ]

    def turn(*arrays):
        turned = [x.transpose(axes) for x in arrays for axes in itertools.permutations(range(3))]
        return [*turned, np.flip(arrays[1]).T]

    assert_same(fused(turn, *arrays), turn(*arrays))


def test_tiles_that_overlap_are_not_written_in_place(fused):
    def residual(w, x, y):
        return (w @ x).reshape(512, 7, 7) + y.transpose(2, 0, 1)

    operands = [np.ones(shape, "float32") for shape in [(512, 1), (1, 49), (7, 7, 512)]]
    assert_same(fused(residual, *operands), residual(*operands))


@pytest.mark.parametrize("shape", [(2304, 2048), (2305, 2047)], ids=str)
def test_results_too_large_for_the_caches(fused, shape):
    x = np.arange(math.prod(shape), dtype="float32").reshape(shape)

    def function(x):
        return x + 1, x - x.max(1, keepdims=True), x.T * 2, x[1:, 3:] + x[0, 3:]

    assert_same(fused(function, x), function(x))


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64"])
def test_large_results_whose_rows_start_within_cache_lines(executor, fused, dtype):
    cache = max((each.size_bytes for each in executor.device.description.caches), default=0)
    rows = min(cache, 128 << 20) // (2 * 3 * 2053 * np.dtype(dtype).itemsize) + 7
    x = np.random.default_rng(6).integers(0, 99, (rows, 3, 2053), "uint8").astype(dtype)
    functions = [
        lambda x: x + x[0, 0],
        lambda x: x[..., ::-1] - x.max(-1, keepdims=True),
        lambda x: (y := x - x.min((1, 2), keepdims=True) * x[0, 0], y * np.float64(2)),
        lambda x: np.concatenate([x, x[:1]]) + x[0, 0],  # In place.
    ]
    for function in functions:
        assert_same(fused(function, x), function(x))


def test_what_the_emitter_lacks_runs_in_the_library(executor, lacks, fused):
    def function(z, half, empty):
        spectrum = np.fft.fft((z * 2 + 1).T)
        return abs(spectrum) + 1, spectrum.real.T, np.exp(half)[::-1], empty.sum(0) + 1, empty.T * 2

    z = np.arange(12).reshape(3, 4) * (1 + 2j)
    operands = z, np.linspace(0, 1, 5, dtype="float16"), np.zeros((0, 3))
    if "complex" in lacks:
        with pytest.raises(deviced.Unimplemented, match="lacks complex"):
            fused(function, *operands)
        return
    assert_same(fused(function, *operands), function(*operands), rtol=1e-3)
    plan = executor.explain(deviced.trace(function, *operands), measure=False)
    assert {"library", "loop"} <= {each.kind for each in plan.kernels}


@pytest.mark.parametrize(
    ("most_elements", "seeds"), [(3000, range(300)), (600_000, range(60))], ids=str
)
def test_random_graphs(fused, lacks, some, most_elements, seeds):
    for seed in some(seeds, 15):
        function, operands = random_function(seed, most_elements, sorts="sort" not in lacks)
        try:
            assert_same(fused(function, *operands), in_numpy(function, *operands))
        except Exception as failure:
            raise AssertionError(f"seed {seed}:\n{deviced.trace(function, *operands)}") from failure


def many_folds(x):
    for _ in range(12):
        x = x / x.max(1, keepdims=True) + 1
    return x, sum((x * n).max(1) + (x > n).sum(1) for n in range(2, 7))


def test_many_reductions_of_the_same_rows(fused):
    x = np.random.default_rng(0).random((9, 4096))
    for found, expected in zip(fused(many_folds, x), many_folds(x), strict=True):
        assert_same(found, expected)


def test_shifts_of_any_type(fused):
    def shifts(x):
        return np.fft.fftshift(x), np.fft.ifftshift(x), np.fft.fftshift(x, axes=1)

    for dtype in ("int8", "complex128"):
        x = np.arange(60).reshape(3, 5, 4).astype(dtype)
        for found, expected in zip(fused(shifts, x), shifts(x), strict=True):
            assert_same(found, expected)
