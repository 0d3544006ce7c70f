"""The element types that devices hold, and an array's shape and type together."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, Self, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from deviced.common import limits
from deviced.common.errors import InvalidArgument
from deviced.v1 import array_pb2

Shape = tuple[int, ...]

# NumPy has no arithmetic of its own for it, so it serves for storage only.
BFLOAT16 = "bfloat16"

_NUMBERS = {
    name.removeprefix("DATA_TYPE_").lower(): array_pb2.DataType.ValueType(number)
    for name, number in array_pb2.DataType.items()
    if number != array_pb2.DATA_TYPE_UNSPECIFIED
}
_NAMES: dict[int, str] = {number: name for name, number in _NUMBERS.items()}


def device_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Returns the element type in which a device holds `dtype`, whatever its byte order."""
    try:
        return _named(
            dtype if type(dtype) is str and dtype in _NUMBERS else _name_of(np.dtype(dtype))
        )
    except (KeyError, TypeError, ValueError, SyntaxError):
        raise InvalidArgument(
            f"devices do not hold {dtype!r}; they hold {', '.join(_NUMBERS)}", "UNSUPPORTED_DTYPE"
        ) from None


def dtype_from_proto(number: int) -> np.dtype[Any]:
    if number not in _NAMES:
        raise InvalidArgument(f"dtype {number} is no element type", "UNSUPPORTED_DTYPE")
    return _named(_NAMES[number])


@functools.lru_cache(256)
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out anew each time, in microseconds.


@functools.cache
def _named(name: str) -> np.dtype[Any]:
    if name not in _NUMBERS:
        raise KeyError(name)
    if name == BFLOAT16:
        import ml_dtypes  # Late, so that only its users pay for it.

        storage_type: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return storage_type
    return np.dtype(name)


class _SpecFields(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    nbytes: int


class Spec(_SpecFields):
    """An array's shape and element type. A tuple, so that hashing and comparing are quick."""

    __slots__ = ()

    def __new__(cls, shape: Iterable[SupportsIndex] | int, dtype: DTypeLike) -> Self:
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        except TypeError:
            raise InvalidArgument(f"the shape {shape!r} is not of integers", "BAD_SHAPE") from None
        limits.check_count("axes", len(sizes), limits.MAX_RANK)
        if sizes and min(sizes) < 0:
            raise InvalidArgument(f"the shape {sizes} has a negative size", "BAD_SHAPE")
        dtype = device_dtype(dtype)
        # Sizes of 0 are left out, because NumPy's strides overflow all the same.
        if math.prod(filter(None, sizes)) * dtype.itemsize > limits.MAX_ARRAY_BYTES:
            raise InvalidArgument(
                f"the shape {sizes} is too large: an array has at most "
                f"{limits.MAX_ARRAY_BYTES:,} bytes",
                "BAD_SHAPE",
            )
        return tuple.__new__(cls, (sizes, dtype, math.prod(sizes) * dtype.itemsize))

    def __getnewargs__(self) -> tuple[Shape, np.dtype[Any]]:
        return self.shape, self.dtype

    def __repr__(self) -> str:
        return f"Spec({self.shape}, '{self.dtype}')"

    def __str__(self) -> str:
        if self is UNKNOWN:
            return "unknown until it has run"
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_for_storage(self) -> bool:
        return _name_of(self.dtype) == BFLOAT16

    def check_byte_count(self, nbytes: int) -> None:
        if nbytes != self.nbytes:
            raise InvalidArgument(
                f"an array of {self} has {self.nbytes:,} bytes, and its data has {nbytes:,}",
                "WRONG_BYTE_COUNT",
            )

    def to_proto(self) -> array_pb2.ArraySpec:
        return array_pb2.ArraySpec(shape=self.shape, dtype=_NUMBERS[_name_of(self.dtype)])

    @classmethod
    def from_proto(cls, spec: array_pb2.ArraySpec) -> Self:
        return cls(spec.shape[:], dtype_from_proto(spec.dtype))


# That of a model's output, or of an op on one, until it has run. It equals no other.
UNKNOWN: Spec = tuple.__new__(Spec, ((-1,), np.dtype(bool), 0))
