"""A model's named inputs and outputs, and the check of an array against one."""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np

from deviced.common.errors import InvalidArgument
from deviced.common.spec import UNKNOWN, Spec, dtype_from_proto
from deviced.v1 import primitive_pb2 as pb


class TensorInfo(NamedTuple):
    """A size is a number, a name, or None. With no axes, the rank is 0 or is not declared."""

    shape: tuple[int | str | None, ...]
    dtype: np.dtype[Any]

    @classmethod
    def from_proto(cls, tensor: pb.TensorInfo) -> Self:
        shape = tuple(x.size if x.HasField("size") else x.name or None for x in tensor.shape)
        return cls(shape, dtype_from_proto(tensor.dtype))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join('?' if x is None else str(x) for x in self.shape)}]"

    def check(self, name: str, spec: Spec) -> None:
        sizes = zip(self.shape, spec.shape, strict=False)
        fits = len(self.shape) in (0, spec.ndim) and all(
            a == b or type(a) is not int for a, b in sizes
        )
        if spec is not UNKNOWN and not (fits and spec.dtype == self.dtype):
            message = f"the model's input {name!r} is {self}, and is given {spec}"
            raise InvalidArgument(message, "OPERAND_MISMATCH")


def by_name(tensors: Collection[pb.TensorInfo]) -> dict[str, TensorInfo]:
    return {each.name: TensorInfo.from_proto(each) for each in tensors}
