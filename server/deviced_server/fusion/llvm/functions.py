"""The transcendental functions: the common ones inline, and the others through the C library."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from deviced_server.fusion.llvm import series
from deviced_server.fusion.llvm.code import Lanes
from deviced_server.fusion.llvm.series import LN2, PI, Series, parts

# Up to here, three parts of π/2 leave an angle's remainder all of its digits. By the type's size.
_LARGEST_INLINE_ANGLES = {4: 2.0**18, 8: 2.0**40}
_INT32 = np.dtype("i4")


def apply(name: str, *operands: Lanes) -> Lanes:
    return _INLINE[name](*operands) if name in _INLINE else _call_for_each_lane(name, *operands)


def _call_for_each_lane(name: str, *operands: Lanes) -> Lanes:
    code = operands[0].code
    first, *_ = aligned = code.align(*operands)
    dtype, symbol = first.dtype, f"{name}f" if first.dtype.itemsize == 4 else name
    buffers = [code.buffer(dtype, first.width) for _ in aligned]
    for buffer, each in zip(buffers, aligned, strict=True):
        code.store(buffer, each)

    def call(lane: Lanes) -> None:
        places = [code.address(each, dtype, lane) for each in buffers]
        code.store(places[0], code.call(symbol, dtype, 1, [code.load(x, dtype) for x in places]))

    code.loop(0, first.width, call)
    return code.load(buffers[0], dtype, first.width)


def _polynomial(which: Series, x: Lanes) -> Lanes:
    *rest, last = series.coefficients(which, x.dtype)
    total = x.code.constant(last, x.dtype)
    for coefficient in reversed(rest):
        total = total.fma(x, coefficient)
    return total


def _clamp(x: Lanes, lowest: float, highest: float) -> Lanes:
    """NaN passes."""
    x = (x > highest).select(highest, x)
    return (x < lowest).select(lowest, x)


def _count_steps(x: Lanes, step: Any, precision: int, bias: int = 0) -> tuple[Lanes, Lanes]:
    """Returns x's distance from the nearest multiple of `step`, and that multiple's number.

    The number, plus `bias`, is in the low bits of an integer whose high bits mean nothing.
    """
    shifter = 1.5 * 2.0 ** np.finfo(x.dtype).nmant + bias  # A sum with it has no fraction.
    shifted = x.fma(float(1 / step), shifter)
    count = shifted - shifter
    for part in parts(step, x.dtype, precision):
        x = count.fma(-part, x)
    return x, shifted.bits


def _power_of_two(biased: Lanes, dtype: np.dtype[Any]) -> Lanes:
    return (biased << np.finfo(dtype).nmant).view(dtype)


def _exp(x: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    x = _clamp(x, (info.minexp - info.nmant - 2) * math.log(2), (info.maxexp + 1) * math.log(2))
    r, exponent = _count_steps(x, LN2, 2, bias=2 * (info.maxexp - 1))
    near_one = _polynomial(series.EXP, r).fma(r, 1).fma(r, 1)
    # In two factors, as one could not reach subnormal or infinite results.
    half = exponent >> 1
    return near_one * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)


def _scaled_expm1(x: Lanes, halvings: int) -> Lanes:
    """Returns expm1(x) / 2**halvings, for an x at which that is neither tiny nor huge."""
    r, exponent = _count_steps(x, LN2, 2, bias=np.finfo(x.dtype).maxexp - 1 - halvings)
    scale = _power_of_two(exponent, x.dtype)
    return _polynomial(series.EXP, r).fma(r * r, r).fma(scale, scale - 0.5**halvings)


def _expm1(x: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    result = _scaled_expm1(_clamp(x, -info.nmant - 2, (info.maxexp + 1) * math.log(2)), 2) * 4
    return (abs(x) < float(info.eps) / 4).select(x, result)


def _tanh(x: Lanes) -> Lanes:
    saturated = np.finfo(x.dtype).nmant
    doubled = abs(x + x)
    grown = _scaled_expm1((doubled > saturated).select(saturated, doubled), 0)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _split_log(x: Lanes) -> tuple[Lanes, Lanes]:
    """Returns e and log(m), where x is m * 2**e and m is near 1. Special cases go in log(m)."""
    info = np.finfo(x.dtype)
    is_tiny = x < float(info.tiny)
    bits = is_tiny.select(x * 2.0**info.nmant, x).bits
    lowest = int(x.dtype.type(math.sqrt(0.5)).view(bits.dtype))
    above = bits - lowest
    f = ((above & (1 << info.nmant) - 1) + lowest).view(x.dtype) - 1
    # Few CPUs convert vectors of 64-bit integers.
    top = above if x.dtype.itemsize == 4 else (above >> 32).cast("trunc", _INT32)
    exponent = top.shift_signed(info.nmant % 32).cast("sitofp", x.dtype)
    s = f / (f + 2)
    z = s * s
    logarithm = _polynomial(series.LOG, z).fma(z, -f).fma(s, f)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    is_ordinary = (x > 0) & (x < math.inf)
    return is_tiny.select(exponent - info.nmant, exponent), is_ordinary.select(logarithm, special)


def _log(x: Lanes) -> Lanes:
    exponent, logarithm = _split_log(x)
    high, low = parts(LN2, x.dtype, 2)
    return exponent.fma(high, exponent.fma(low, logarithm))


def _log2(x: Lanes) -> Lanes:
    exponent, logarithm = _split_log(x)
    return logarithm.fma(float(1 / LN2), exponent)


def _log1p(x: Lanes) -> Lanes:
    rounded = x + 1
    lost = x - (rounded - 1)
    logarithm = _log(rounded)
    corrected = (abs(lost) > 0).select(logarithm + lost / rounded, logarithm)
    return x.equals(0).select(x, corrected)


def _sine(name: str, quarter_turns: int) -> Callable[[Lanes], Lanes]:
    def evaluate(x: Lanes) -> Lanes:
        last_bit, magnitude = 8 * x.dtype.itemsize - 1, abs(x)
        r, quadrant = _count_steps(magnitude, PI / 2, 3, bias=quarter_turns)
        z = r * r
        sine = _polynomial(series.SIN, z).fma(z * r, r)
        cosine = _polynomial(series.COS, z).fma(z, 1)
        flips = quadrant << last_bit - 1
        flips = flips ^ x.bits if name == "sin" else flips
        chosen = (quadrant << last_bit < 0).select(cosine, sine)
        result = (chosen.bits ^ (flips & -1 << last_bit)).view(x.dtype)
        is_far = magnitude > _LARGEST_INLINE_ANGLES[x.dtype.itemsize]
        exact: Lanes = x.code.when(
            is_far.any(), lambda: is_far.select(_call_for_each_lane(name, x), result), result
        )
        return exact

    return evaluate


def _reduced_asin(x: Lanes) -> tuple[Lanes, Lanes]:
    """Returns whether |x| is over 1/2, and then acos(|x|) / 2, or else asin(|x|)."""
    magnitude = abs(x)
    is_large = magnitude > 0.5
    z = is_large.select(magnitude.fma(-0.5, 0.5), x * x)
    root = is_large.select(z.intrinsic("sqrt"), magnitude)
    return is_large, _polynomial(series.ASIN, z).fma(z * root, root)


def _asin(x: Lanes) -> Lanes:
    is_large, angle = _reduced_asin(x)
    high, low = parts(PI / 2, x.dtype, 2)
    return is_large.select(angle.fma(-2, low) + high, angle).intrinsic("copysign", x)


def _acos(x: Lanes) -> Lanes:
    is_large, angle = _reduced_asin(x)
    high, low = parts(PI / 2, x.dtype, 2)
    at_ends = (x < 0).select(angle.fma(-2, 2 * low) + 2 * high, angle + angle)
    return is_large.select(at_ends, low - angle.intrinsic("copysign", x) + high)


def _atan2(y: Lanes, x: Lanes) -> Lanes:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    slope = is_steep.select(run, rise) / is_steep.select(rise, run)
    # Two zeros and two infinities have no quotient.
    slope = rise.equals(run).select((rise > 0).cast("uitofp", x.dtype), slope)
    is_turned = slope > math.tan(math.pi / 8)
    t = is_turned.select((slope - 1) / (slope + 1), slope)
    z = t * t
    angle = _polynomial(series.ATAN, z).fma(z * t, t)
    high, low = parts(PI, x.dtype, 2)
    angle = is_turned.select(angle + low / 4 + high / 4, angle)
    angle = is_steep.select(low / 2 - angle + high / 2, angle)
    return (x.bits < 0).select(low - angle + high, angle).intrinsic("copysign", y)


_INLINE: dict[str, Callable[..., Lanes]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "sin": _sine("sin", 0),
    "cos": _sine("cos", 1),
    "asin": _asin,
    "acos": _acos,
    "atan": lambda x: _atan2(x, x.code.constant(1, x.dtype)),
    "atan2": _atan2,
}
