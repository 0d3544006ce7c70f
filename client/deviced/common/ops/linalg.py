"""Linear algebra."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deviced.common.ops.table import Placement, Plan, cast_bytes, op, would_stall
from deviced.common.spec import Spec

# About how many multiply-adds take as long as one element of an elementwise op.
_PRODUCTS_PER_ELEMENT = 8


@op("matmul")
def _matmul(x1: Spec, x2: Spec, /) -> Plan:
    if not x1.ndim or not x2.ndim:
        raise ValueError("each operand needs at least one axis")
    inner = x2.shape[-2:][0]
    if x1.shape[-1] != inner:
        raise ValueError(f"the inner sizes {x1.shape[-1]} and {inner} differ")
    batch = np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    rows, columns = x1.shape[-2:-1], x2.shape[-2:][1:]
    result = Spec(batch + rows + columns, np.result_type(x1.dtype, x2.dtype))
    return Plan(
        (result,),
        _pair_by_pair if would_stall(result.size, inner) else np.matmul,
        Placement.OUT,
        scratch_bytes=cast_bytes(x1, result.dtype) + cast_bytes(x2, result.dtype),
        extra_work=result.size * inner // _PRODUCTS_PER_ELEMENT,
    )


def _pair_by_pair(x1: NDArray[Any], x2: NDArray[Any], out: NDArray[Any]) -> None:
    batch = np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    x1, x2 = (
        np.broadcast_to(x.astype(out.dtype, copy=False), batch + x.shape[-2:]) for x in (x1, x2)
    )
    for index in np.ndindex(batch):
        out[index] = np.dot(x1[index], x2[index])
