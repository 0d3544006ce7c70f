"""Functions from real work. Each takes the array module first: NumPy, or jax.numpy."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

# Rows and columns. Each function derives its operands' shapes from them.
SIZES = {"small": (16, 256), "large": (4096, 4096), "odd": (3001, 2053)}
CARD_SIZE = (8192, 8192)
DTYPES = ("float32", "float64")


def gelu(np: Any, x: Any, bias: Any) -> Any:
    x = x + bias
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))


def softmax(np: Any, x: Any) -> Any:
    grown = np.exp(x - x.max(axis=-1, keepdims=True))
    return grown / grown.sum(axis=-1, keepdims=True)


def layer_norm(np: Any, x: Any, gain: Any, bias: Any) -> Any:
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred / np.sqrt(variance + 1e-5) * gain + bias


def rms_norm(np: Any, x: Any, gain: Any) -> Any:
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6) * gain


def log_sum_exp(np: Any, x: Any) -> Any:
    top = x.max(axis=-1, keepdims=True)
    return np.log(np.exp(x - top).sum(axis=-1)) + top[:, 0]


def adam(np: Any, weights: Any, gradient: Any, mean: Any, square: Any, step: Any) -> Any:
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient**2
    update = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return weights - 1e-3 * update, mean, square


def black_scholes(np: Any, spot: Any, strike: Any, years: Any) -> Any:
    def normal_cdf(d: Any) -> Any:  # Abramowitz and Stegun, 26.2.17.
        k = 1 / (1 + 0.2316419 * abs(d))
        series = 0.31938153 + k * (
            -0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))
        )
        tail = np.exp(-0.5 * d * d) / math.sqrt(2 * math.pi) * k * series
        return np.where(d > 0, 1 - tail, tail)

    rate, volatility = 0.02, 0.3
    spread = volatility * np.sqrt(years)
    d = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
    return spot * normal_cdf(d) - strike * np.exp(-rate * years) * normal_cdf(d - spread)


def haversine(np: Any, lat1: Any, lon1: Any, lat2: Any, lon2: Any) -> Any:
    lat1, lon1, lat2, lon2 = map(np.radians, (lat1, lon1, lat2, lon2))
    across = np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371 * np.arcsin(np.sqrt(np.sin((lat2 - lat1) / 2) ** 2 + across))


def distances(np: Any, a: Any, b: Any) -> Any:
    return np.sqrt(((a[:, None] - b[None]) ** 2).sum(axis=-1))


def standardise(np: Any, x: Any) -> Any:
    return (x - x.mean(axis=0)) / x.std(axis=0)


def stencil(np: Any, u: Any) -> Any:
    centre = u[1:-1, 1:-1]
    return centre + 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre)


def symmetrise(np: Any, a: Any, b: Any) -> Any:
    return (a + b.T) / 2


def mlp(np: Any, x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    return softmax(np, gelu(np, x @ w1, b1) @ w2 + b2)


class Case(NamedTuple):
    function: Callable[..., Any]
    # From rows and columns: for each operand a shape, a shape with a range, or a number.
    operands: Callable[[int, int], list[Any]]


def _uniform(shape: tuple[int, ...], lowest: float, highest: float) -> list[Any]:
    return [shape, lowest, highest]


HOST_CASES = {
    "GELU": Case(gelu, lambda r, c: [(r, c), (c,)]),
    "softmax": Case(softmax, lambda r, c: [(r, c)]),
    "layer norm": Case(layer_norm, lambda r, c: [(r, c), (c,), (c,)]),
    "RMS norm": Case(rms_norm, lambda r, c: [(r, c), (c,)]),
    "log-sum-exp": Case(log_sum_exp, lambda r, c: [(r, c)]),
    "Adam step": Case(adam, lambda r, c: [(r, c), (r, c), (r, c), _uniform((r, c), 0.5, 1), 10.0]),
    "Black-Scholes": Case(
        black_scholes, lambda r, c: [_uniform((r * c,), 5, 30)] * 2 + [_uniform((r * c,), 0.25, 10)]
    ),
    "haversine": Case(haversine, lambda r, c: [_uniform((r * c,), -60, 60)] * 4),
    "distances": Case(distances, lambda r, c: [(r // 4, c // 64), (r // 4, c // 64)]),
    "standardise": Case(standardise, lambda r, c: [(r, c)]),
    "stencil": Case(stencil, lambda r, c: [(r, c)]),
    "add transposed": Case(symmetrise, lambda r, c: [(r, c), (c, r)]),
    "MLP": Case(
        mlp,
        lambda r, c: [
            (r, c // 32),
            _uniform((c // 32, c // 4), -0.1, 0.1),
            (c // 4,),
            _uniform((c // 4, 10), -0.1, 0.1),
            (10,),
        ],
    ),
}
CASES = HOST_CASES | {
    "copy": Case(lambda np, x: x.copy(), lambda r, c: [(r, c)]),
    "matmul": Case(lambda np, a, b: a @ b, lambda r, c: [(r, c), (c, r)]),
}
CARD_CASES = [each for each in CASES if each != "distances"]  # NumPy's check of it takes 4 GiB.


def operands_for(name: str, size: str, dtype: str) -> list[Any]:
    random = numpy.random.default_rng(0)

    def make(wanted: Any) -> Any:
        if isinstance(wanted, float):
            return wanted
        shape, lowest, highest = (wanted, -3, 3) if isinstance(wanted, tuple) else wanted
        return random.random(shape, dtype) * (highest - lowest) + lowest

    return list(map(make, CASES[name].operands(*SIZES.get(size, CARD_SIZE))))


def seconds_per_call(call: Callable[[], Any], size: str, wait: Callable[[Any], Any] = id) -> float:
    """The median of several rounds. In each, one long call or many short ones, and one wait."""
    calls, times = {"small": 200, "card": 20}.get(size, 1), []
    while len(times) < 5 or (len(times) < 25 and sum(times) < 0.3):
        began = time.perf_counter()
        for _ in range(calls):
            result = None  # So that its memory may be used again.
            result = call()
        wait(result)
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:]) / calls


def assert_close(found: Any, expected: Any) -> None:
    if not isinstance(expected, tuple):
        found, expected = (found,), (expected,)
    for ours, right in zip(map(numpy.asarray, found), expected, strict=True):
        assert (ours.shape, ours.dtype) == (right.shape, right.dtype)
        assert abs(ours - right).max() <= 1e-4 * abs(right).max()
