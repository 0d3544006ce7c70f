"""Spells the ops that need each element's position."""

import numpy as np

from deviced.common.ops import Op
from deviced_server.fusion.network import Network
from deviced_server.fusion.nodes import Ref

OPS = ("arange", "linspace", "eye")

_DOUBLE = np.dtype(float)


def spell(net: Network, op: Op) -> Ref:
    """Each takes NumPy's steps, in NumPy's types, so as to round alike."""
    (result,), given, apply = op.outputs, op.attributes, net.apply
    if op.name == "eye":
        k = min(max(given["k"], -result.shape[0]), result.shape[1])
        rows = net.reshape(net.positions(result.shape[0]), (result.shape[0], 1))
        return apply("equal", apply("add", rows, k), net.positions(result.shape[1]))
    positions = net.positions(result.size)
    if op.name == "arange":
        ends = [given["start"], given["start"] + given["step"]][: result.size]
        first, second = (
            net.working(net.constant(np.array(ends[n], result.dtype)), result.dtype)
            for n in (0, -1)
        )
        steps = apply(
            "multiply", net.convert(positions, first.dtype), apply("subtract", second, first)
        )
        later = apply("where", apply("equal", positions, 1), second, apply("add", first, steps))
        return apply("where", apply("equal", positions, 0), first, later)
    span, gaps = given["stop"] - given["start"], result.size - given["endpoint"]
    values = net.convert(positions, _DOUBLE)
    if gaps and span / gaps == 0:
        values = apply("multiply", apply("divide", values, gaps), span)
    else:
        values = apply("multiply", values, span / (gaps or 1))
    values = apply("add", values, given["start"])
    if given["endpoint"] and gaps:
        values = apply("where", apply("equal", positions, gaps), given["stop"], values)
    return apply("floor", values) if result.dtype.kind in "iu" else values
