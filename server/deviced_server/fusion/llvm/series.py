"""The polynomials and constants of the inline functions, worked out from their power series."""

import functools
import math
from collections.abc import Callable
from decimal import Context
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
LN2 = Fraction(Context(prec=60).ln(2))

_TERMS = 30


class Series(NamedTuple):
    """What is left of a function's series, once its leading terms have been taken out exactly."""

    term: Callable[[int], float]
    reach: float  # The largest argument, in magnitude.
    is_in_squares: bool  # Then the argument is never negative.
    weight: float  # The most by which an error in it counts, relative to the function's value.


def _inverse_factorial(n: int) -> float:
    return 1 / math.factorial(n)


# exp(r) = 1 + r + r² EXP(r)
EXP = Series(lambda k: _inverse_factorial(k + 2), 0.3467, False, 0.42)
# log((1 + s) / (1 - s)) = 2s + s³ LOG(s²)
LOG = Series(lambda k: 2 / (2 * k + 3), 0.0295, True, 0.015)
# sin(r) = r + r³ SIN(r²), and cos(r) = 1 + r² COS(r²)
SIN = Series(lambda k: (-1) ** (k + 1) * _inverse_factorial(2 * k + 3), 0.64, True, 0.72)
COS = Series(lambda k: (-1) ** (k + 1) * _inverse_factorial(2 * k + 2), 0.64, True, 0.92)
# asin(x) = x + x³ ASIN(x²), and atan(x) = x + x³ ATAN(x²)
ASIN = Series(lambda k: math.comb(2 * k + 2, k + 1) / 4 ** (k + 1) / (2 * k + 3), 0.25, True, 0.5)
ATAN = Series(lambda k: (-1) ** (k + 1) / (2 * k + 3), 0.172, True, 0.2)


@functools.cache
def coefficients(series: Series, dtype: np.dtype[Any]) -> list[float]:
    """Returns the shortest polynomial that is within about one rounding error, constant first.

    This is Chebyshev economisation: the last term is traded for its best approximation by the
    earlier ones, for as long as the errors that this makes stay within the tolerance.
    """
    terms = [series.term(k) for k in range(_TERMS)]
    spare = float(np.finfo(dtype).eps) / 2 / series.weight
    while True:
        ripple = _ripple(len(terms) - 1, series)
        height = terms[-1] / ripple[-1]
        if (spare := spare - abs(height)) < 0:
            return terms
        terms = [term - height * each for term, each in zip(terms[:-1], ripple, strict=False)]


def _ripple(degree: int, series: Series) -> list[float]:
    """Returns the Chebyshev polynomial that stays within ±1 over the series' range."""
    step = 2 if series.is_in_squares else 1
    plain = _chebyshev(step * degree)[::step]
    return [each / series.reach**power for power, each in enumerate(plain)]


@functools.cache
def _chebyshev(degree: int) -> list[int]:
    if degree < 2:
        return [0] * degree + [1]
    previous, before = [0, *_chebyshev(degree - 1)], [*_chebyshev(degree - 2), 0, 0]
    return [2 * a - b for a, b in zip(previous, before, strict=True)]


@functools.cache
def parts(constant: Fraction, dtype: np.dtype[Any], count: int) -> list[float]:
    """Returns numbers of this type whose sum is the constant, to many more digits than one has."""
    first = float(dtype.type(float(constant)))
    return [first, *parts(constant - Fraction(first), dtype, count - 1)] if count > 1 else [first]
