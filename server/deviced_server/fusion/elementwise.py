"""Spells elementwise ops in scalar ops, with NumPy's type promotion made explicit."""

import math
from typing import Any

import numpy as np

from deviced.common.ops import Op
from deviced.common.spec import Spec
from deviced_server.fusion.network import NeedsLibrary, Network
from deviced_server.fusion.nodes import Kind, Ref

_BOOL = np.dtype(bool)
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_ON_BOOLS = {
    **{f"logical_{each}": f"bitwise_{each}" for each in ("and", "or", "xor")},
    "logical_not": "bitwise_invert",
    "add": "bitwise_or",
    "multiply": "bitwise_and",
}
_LARGEST_MULTIPLIED_POWER = 4  # Each product rounds, and more would leave 4 ULP behind.


def spell(net: Network, op: Op, operands: list[Ref]) -> Ref:
    (result,) = op.outputs
    match op.name, operands:
        case "astype" | "real", [x]:
            return net.convert(x, result.dtype)
        case "round", [x] if op.attributes["decimals"] == 0 and x.dtype == result.dtype:
            return net.apply("round", x) if x.dtype.kind == "f" else net.convert(x, result.dtype)
        case "where", [condition, *choices]:
            _check_fixed_integers(choices, result.dtype)
            choices = [net.convert(each, result.dtype) for each in choices]
            return net.apply("where", net.convert(condition, _BOOL), *choices)
        case "clip", [x, lowest, highest]:
            _check_fixed_integers(operands, result.dtype)
            return _clip(net, net.convert(x, result.dtype), lowest, highest)
    ufunc = op.plan.compute
    if not isinstance(ufunc, np.ufunc) or ufunc.signature:
        raise NeedsLibrary
    given: list[Any] = [
        x.dtype if type(x) is Spec else _BOOL if x is bool else x for x in op.operands
    ]
    try:
        *dtypes, returned = ufunc.resolve_dtypes((*given, None))
    except TypeError:
        raise NeedsLibrary from None
    if len(set(dtypes)) > 1 or returned != result.dtype:  # As when comparing int64 with uint64.
        raise NeedsLibrary
    if returned == _BOOL:
        _check_fixed_integers(operands, dtypes[0])
    return _apply(net, op.name, [net.convert(each, dtypes[0]) for each in operands])


def _check_fixed_integers(operands: list[Ref], dtype: np.dtype[Any]) -> None:
    """These ops take a Python integer that their type cannot hold, and a later one may be such."""
    for each in operands:
        if dtype.kind in "iu" and each.node.type is int and each.node.kind is not Kind.CONSTANT:
            raise NeedsLibrary


def _apply(net: Network, name: str, operands: list[Ref]) -> Ref:
    x, apply = operands[0], net.apply
    is_float = x.dtype.kind == "f"
    match name:
        case "greater" | "greater_equal":
            return apply(_MIRRORED[name], *operands[::-1])
        case "positive" | "conj":
            return x
        case "floor" | "ceil" | "trunc" if not is_float:
            return x
        case "abs" if x.dtype.kind in "bu":
            return x
        case "square":
            return apply("multiply", x, x)
        case "reciprocal" if is_float:
            return apply("divide", 1, x)
        case "isnan" | "isinf" if not is_float:
            return net.constant(np.array(False)).broadcast(x.shape)
        case "isfinite" if not is_float:
            return net.constant(np.array(True)).broadcast(x.shape)
        case "isnan":
            return apply("not_equal", x, x)
        case "isinf" | "isfinite":
            return apply("equal" if name == "isinf" else "less", apply("abs", x), math.inf)
        case "sign":
            rest = apply("abs", x)  # 0 or NaN, where it is used.
            rest = rest if x.dtype.kind == "u" else apply("where", apply("less", x, 0), -1, rest)
            return apply("where", apply("less", 0, x), 1, rest)
        case "pow":
            return _power(net, *operands)
        case "logaddexp":
            y = operands[1]
            gap = apply("where", apply("equal", x, y), 0, apply("subtract", x, y))
            excess = apply("log1p", apply("exp", apply("negative", apply("abs", gap))))
            return apply("add", apply("maximum", x, y), excess)
    if name.startswith("logical_") or (x.dtype == _BOOL and name in _ON_BOOLS):
        return apply(_ON_BOOLS[name], *(net.convert(each, _BOOL) for each in operands))
    return apply(name, *operands)


def _clip(net: Network, x: Ref, lowest: Ref, highest: Ref) -> Ref:
    given = (("maximum", lowest), ("minimum", highest))
    bounds = {name: net.convert(b, x.dtype) for name, b in given if b.node.type is not type(None)}
    # Between two zeros, NumPy keeps x's sign only beside two single bounds.
    keeps_sign = [each.size for each in bounds.values()] == [1, 1]
    for name, bound in bounds.items():
        x = net.apply(name, bound, x) if keeps_sign else net.apply(name, x, bound)
    return x


def _power(net: Network, x: Ref, exponent: Ref) -> Ref:
    apply = net.apply
    fixed = exponent.node.detail.item() if exponent.node.is_immediate else None
    if fixed == 0:
        return net.constant(np.ones((), x.dtype))
    if x.dtype.kind != "f":
        if fixed is None or fixed < 0:
            raise NeedsLibrary
        return _multiplied(net, x, fixed)
    if fixed in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        return _multiplied(net, x, int(fixed or 0))
    if fixed == -1:
        return apply("divide", 1, x)
    if fixed == -0.5:  # Unlike a root, a power takes -0 and -inf for their opposites.
        root = apply(
            "sqrt", apply("where", apply("equal", x, -math.inf), math.inf, apply("add", x, 0))
        )
        return apply("divide", 1, root)
    if exponent.size == 1 and fixed in (None, 0.5):  # NumPy takes a root for a lone 0.5.
        root = apply("sqrt", x)
        return (
            root
            if fixed
            else apply("where", apply("equal", exponent, 0.5), root, apply("pow", x, exponent))
        )
    return apply("pow", x, exponent)


def _multiplied(net: Network, x: Ref, exponent: int) -> Ref:
    if exponent == 1:
        return x
    half = _multiplied(net, x, exponent // 2)
    square = net.apply("multiply", half, half)
    return net.apply("multiply", square, x) if exponent % 2 else square
