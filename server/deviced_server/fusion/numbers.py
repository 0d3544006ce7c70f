"""How a Python number takes an array's type. NumPy's ops differ on one that is too large."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Typing = Callable[[Any, np.dtype[Any]], NDArray[Any]]


def _clamped(number: int, dtype: np.dtype[Any]) -> int:
    return int(min(max(number, np.iinfo(dtype).min), np.iinfo(dtype).max))


TYPINGS: dict[str, Typing] = {
    # It raises OverflowError, as arithmetic does.
    "exact": np.array,
    "cast": lambda number, dtype: np.array(number).astype(dtype),
    # For the bounds of a clip, which may lie beyond the type on their own side.
    "floor": lambda number, dtype: np.array(max(number, np.iinfo(dtype).min), dtype),
    "ceiling": lambda number, dtype: np.array(min(number, np.iinfo(dtype).max), dtype),
    # For comparisons.
    "clamped": lambda number, dtype: np.array(_clamped(number, dtype), dtype),
    "is_below": lambda number, dtype: np.array(number < np.iinfo(dtype).min, dtype),
    "is_above": lambda number, dtype: np.array(number > np.iinfo(dtype).max, dtype),
}
