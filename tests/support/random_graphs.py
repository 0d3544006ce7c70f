"""Random NumPy functions whose results are exact, so that any difference at all is a fault."""

import math
import random
import warnings

import numpy as np

DTYPES = ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64", "f4", "f4", "f8"]
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 40, 67, 130]
BINARY = """
    add subtract multiply divide floor_divide remainder less greater_equal equal not_equal
    logical_and logical_xor bitwise_and bitwise_or left_shift right_shift add multiply subtract
"""
UNARY = "negative abs sqrt square floor rint sign isnan isfinite logical_not invert"


def random_function(seed, most_elements=20_000, sorts=True):
    """Returns a function and its operands."""
    pick = random.Random(seed)
    shape = [most_elements + 1]
    while not most_elements // 300 <= math.prod(shape) <= most_elements:
        sizes = SIZES + [pick.randrange(1, most_elements // 8)] * 3
        shape = [pick.choice(sizes) for _ in range(pick.randint(1, 4))]
    usual = pick.choice(DTYPES)
    operands = [_operand(pick, shape, usual)]
    for _ in range(pick.randint(0, 3)):
        part = [pick.choice([size, size, 1]) for size in shape[pick.choice([0, 0, 1]) :]]
        operands.append(_operand(pick, part, pick.choice([usual, usual, pick.choice(DTYPES)])))
    values, steps = list(operands), []
    operands.append(scalar := pick.choice([0.5, -3.0, 2, 0]))

    for _ in range(pick.randint(2, 30)):
        sources = [pick.choice([-1, -1, -2, pick.randrange(99)]) % len(values) for _ in range(3)]
        a, b, c = (values[each] for each in sources)
        step = pick.choice(_MAKERS)(pick, a)
        if step is _sort and not sorts:
            continue
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                np.broadcast_shapes(a.shape, b.shape, c.shape)
                result = np.asarray(step(a, b, c, scalar))
        except (TypeError, ValueError, IndexError, OverflowError):
            continue
        if result.size <= 3 * most_elements and result.dtype != "float16":
            values.append(result)
            steps.append((step, sources))
    returned = [-1] + [pick.randrange(len(values)) for _ in range(pick.choice([0, 0, 1, 3]))]

    def function(*given):
        *values, scalar = given
        for step, sources in steps:
            values.append(step(*(values[each] for each in sources), scalar))
        return [values[each] for each in returned]

    return function, operands


def _operand(pick, shape, dtype):
    generator = np.random.default_rng(pick.getrandbits(32))
    values = generator.integers(-9, 10, shape).astype(dtype)
    if values.dtype.kind == "f":
        values = values / values.dtype.type(3)
        specials = generator.choice([np.nan, np.inf, -np.inf, -0.0], shape).astype(dtype)
        values = np.where(generator.random(shape) < pick.choice([0, 0, 0.01]), specials, values)
    return np.asarray(values)


def _whole(x):
    """Small whole numbers, whose sums are exact in any order."""
    return np.rint(np.clip(x, -7, 7)) if x.dtype.kind == "f" else x


def _unsigned_zero(x):
    """Which of two zeros is the larger depends on the order in which NumPy meets them."""
    return x + 0 if x.dtype.kind == "f" else x


def _binary(pick, a):
    ufunc, literal = getattr(np, pick.choice(BINARY.split())), pick.choice([1, 3, -2, 0.25, True])
    return pick.choice(
        [
            lambda a, b, c, scalar: ufunc(a, b),
            lambda a, b, c, scalar: ufunc(b, a),
            lambda a, b, c, scalar: ufunc(a, c),
            lambda a, b, c, scalar: ufunc(a, literal),
            lambda a, b, c, scalar: ufunc(1 - scalar, a),
        ]
    )


def _unary(pick, a):
    ufunc = getattr(np, pick.choice(UNARY.split()))
    return lambda a, *_: ufunc(a)


def _choice(pick, a):
    dtype = pick.choice(DTYPES)
    return pick.choice(
        [
            lambda a, b, c, _: np.where(a > b, c, a),
            lambda a, b, c, _: _unsigned_zero(np.maximum(a, b)),
            lambda a, *_: np.nan_to_num(abs(_whole(a))).astype(dtype),
        ]
    )


def _reduction(pick, a):
    axes = tuple(each for each in range(a.ndim) if pick.random() < 0.4)
    axis = pick.choice([-1, -1, 0, None, axes])
    options = {"axis": axis if a.ndim else None, "keepdims": pick.random() < 0.7}
    fold = pick.choice(
        [
            lambda a: _whole(a).sum(**options),
            lambda a: _whole(a.astype("f4")).mean(**options),
            lambda a: _unsigned_zero(a.max(**options)),
            lambda a: _unsigned_zero(a.min(**options)),
            lambda a: (a > 2).any(**options),
            lambda a: np.count_nonzero(a, **options) + np.int64(0),
        ]
    )
    return pick.choice([lambda a, *_: fold(a), lambda a, *_: a - fold(a)])


def _view(pick, a):
    order = pick.sample(range(a.ndim), a.ndim)
    steps = [slice(None)] * 3 + [slice(1, None), slice(None, None, -1), slice(None, -1, 2), -1]
    key = tuple(pick.choice([*steps, slice(None, None, 5)]) for _ in a.shape)
    divisor = pick.choice([each for each in range(1, 40) if a.size % each == 0])
    return pick.choice(
        [
            lambda a, *_: a.transpose(order),
            lambda a, *_: a.transpose(order).copy().transpose(np.argsort(order)) * a,
            lambda a, *_: a[key],
            lambda a, *_: a[1:] + a[:-1],
            lambda a, *_: a.reshape(-1, divisor),
            lambda a, *_: (a.reshape(divisor, -1) * 2).reshape(a.shape),
            lambda a, *_: np.flip(a) + a,
            lambda a, *_: np.broadcast_to(a, (2, *a.shape)),
        ]
    )


def _sort(a, *_):
    return np.sort(_unsigned_zero(a))


def _library_call(pick, a):
    def product(a, *_):
        whole = np.nan_to_num(_whole(a))
        return _unsigned_zero(whole[..., :40, :] @ whole.mT[..., :40])

    return pick.choice(
        [
            product,
            lambda a, *_: np.roll(a, 1, -1),
            lambda a, *_: np.cumsum(_whole(a), 0),
            _sort,
            lambda a, *_: a[..., [0, -1, 0]],
        ]
    )


_MAKERS = [_binary] * 5 + [_unary, _choice, _library_call] + [_reduction, _view] * 3
