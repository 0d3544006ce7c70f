"""Spells elementwise ops in scalar ops, with NumPy's type promotion made explicit."""

import math
from typing import Any

import numpy as np

from deviced.common.ops import Op
from deviced.common.spec import Spec
from deviced_server.fusion import scalar_ops
from deviced_server.fusion.network import BOOL, NeedsLibrary, Network
from deviced_server.fusion.nodes import Ref

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_ON_BOOLS = {
    **{f"logical_{each}": f"bitwise_{each}" for each in ("and", "or", "xor")},
    "logical_not": "bitwise_invert",
    **scalar_ops.OF_BOOLS,
}
_LARGEST_MULTIPLIED_POWER = 4  # Each product rounds, and more would leave 4 ULP behind.


def spell(net: Network, op: Op, operands: list[Ref]) -> Ref:
    """The result may still be in the working type, and need broadcasting."""
    dtype = op.outputs[0].dtype
    match op.name, operands:
        case "astype" | "real", [x]:
            return net.convert(x, dtype)
        case "imag", [x] if x.is_number or x.dtype.kind != "c":
            return net.constant(np.zeros((), dtype))
        case "round", [x]:
            return _round(net, x, dtype, op.attributes["decimals"])
        case "where", [condition, *choices]:
            choices = [net.working(each, dtype, "cast") for each in choices]
            return net.apply("where", net.convert(condition, BOOL), *choices)
        case "clip", [x, lowest, highest]:
            return _clip(net, x, dtype, lowest, highest)
        case "nextafter", _:
            return net.apply("nextafter", *(net.convert(each, dtype) for each in operands))
    ufunc = op.plan.compute
    if not isinstance(ufunc, np.ufunc) or ufunc.signature:
        raise NeedsLibrary
    given: list[Any] = [
        x.dtype if type(x) is Spec else BOOL if x is bool else x for x in op.operands
    ]
    try:
        *dtypes, _ = ufunc.resolve_dtypes((*given, None))
    except TypeError:
        raise NeedsLibrary from None
    dtypes = [np.dtype(int) if each.hasobject else each for each in dtypes]  # Python's integers.
    if op.name in _COMPARISONS and dtypes[0].kind in "iu":
        return _compare_integers(net, op.name, operands, dtypes)
    if op.name in ("maximum", "minimum") and dtype == np.float16:  # There the first of equals wins.
        operands = operands[::-1]
    return _apply(net, op.name, [net.working(each, dtypes[0]) for each in operands])


def _compare_integers(
    net: Network, name: str, operands: list[Ref], dtypes: list[np.dtype[Any]]
) -> Ref:
    """One side may lie outside the other's type: a Python integer, or an int64 beside a uint64."""
    # A side, whether it is outside, and in which direction.
    outside: list[tuple[int, Ref, int]] = []
    common = max(dtypes, key=lambda dtype: dtype.kind == "u")
    sides = []
    for side, (x, dtype) in enumerate(zip(operands, dtypes, strict=True)):
        if x.node.type is int:
            outside += [
                (side, net.convert(x, common, how), sign)
                for how, sign in (("is_below", -1), ("is_above", 1))
            ]
        elif dtype != common:
            outside.append((side, net.apply("less", net.convert(x, dtype), 0), -1))
        sides.append(net.convert(x, common, "clamped"))
    result = _apply(net, name, sides)
    for side, is_outside, sign in outside:
        if not is_outside.node.is_immediate or is_outside.node.detail:
            known = getattr(np, name)(*[sign, 0][:: -1 if side else 1])
            result = net.apply("where", net.convert(is_outside, BOOL), known, result)
    return result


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
        case "reciprocal":
            with np.errstate(all="ignore"):
                of_zero = np.reciprocal(x.dtype.type(0))
            is_unit = apply("equal", _apply(net, "abs", [x]), 1)
            return apply("where", apply("equal", x, 0), of_zero, apply("where", is_unit, x, 0))
        case "isnan" | "isinf" | "isfinite" if not is_float:
            return net.constant(np.array(name == "isfinite"))
        case "isnan":
            return apply("not_equal", x, x)
        case "isinf" | "isfinite":
            return apply("equal" if name == "isinf" else "less", apply("abs", x), math.inf)
        case "sign":
            if x.dtype.kind != "u":  # The magnitude is used only where it is 0 or NaN.
                rest = apply("where", apply("less", x, 0), -1, apply("abs", x))
                return apply("where", apply("less", 0, x), 1, rest)
            return apply("minimum", x, 1)
        case "pow":
            return _power(net, *operands)
        case "floor_divide" | "remainder" if is_float:
            return _divide_floats(net, *operands)[name == "remainder"]
        case "floor_divide" if _is_lone(operands[1]) and x.size > 1:
            _leave_to_numpy(net)
        case "logaddexp":
            y = operands[1]
            gap = apply("where", apply("equal", x, y), 0, apply("subtract", x, y))
            excess = apply("log1p", apply("exp", apply("negative", apply("abs", gap))))
            return apply("add", apply("maximum", x, y), excess)
    if name.startswith("logical_") or (x.dtype == BOOL and name in _ON_BOOLS):
        return apply(_ON_BOOLS[name], *(net.convert(each, BOOL) for each in operands))
    return apply(name, *operands)


def _is_lone(x: Ref) -> bool:
    """Whether it is one number throughout, which is not known until the graph runs."""
    return not x.node.is_immediate and not x.place[1]


def _leave_to_numpy(net: Network) -> None:
    """NumPy looks at such a number, and picks a loop that is several times quicker than ours."""
    if not net.is_for_accelerator:
        raise NeedsLibrary


def _round(net: Network, x: Ref, dtype: np.dtype[Any], decimals: int) -> Ref:
    if dtype.kind in "iu" and decimals >= 0:
        return x
    if dtype.kind == "c":
        raise NeedsLibrary
    # NumPy scales, rounds and scales back, and stores each step in this type.
    stored = dtype if dtype.kind == "f" else np.dtype(float)
    x = net.working(x, stored)
    if not decimals:
        return net.apply("round", x)
    with np.errstate(over="ignore"):
        scale = float(stored.type(math.prod([10.0] * abs(decimals))))
    there, back = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    return net.apply(
        back, net.apply("round", net.working(net.apply(there, x, scale), stored)), scale
    )


def _clip(net: Network, x: Ref, dtype: np.dtype[Any], lowest: Ref, highest: Ref) -> Ref:
    x = net.working(x, dtype)
    bounds = {
        name: net.working(bound, dtype, how if dtype.kind in "iu" else "exact")
        for name, bound, how in (("maximum", lowest, "floor"), ("minimum", highest, "ceiling"))
        if bound.node.type is not type(None)
    }
    # Between two zeros, NumPy keeps x's sign only beside two single bounds.
    keeps_sign = [each.size for each in bounds.values()] == [1, 1]
    for name, bound in bounds.items():
        x = net.apply(name, bound, x) if keeps_sign else net.apply(name, x, bound)
    return x


def _divide_floats(net: Network, a: Ref, b: Ref) -> tuple[Ref, Ref]:
    """Returns Python's `divmod`, except that a divisor of 0 gives an infinity or NaN."""
    apply = net.apply
    rest, plain = apply("fmod", a, b), apply("divide", a, b)
    signs_differ = apply("not_equal", apply("less", b, 0), apply("less", rest, 0))
    is_exact = apply("equal", rest, 0)
    overshot = apply("where", is_exact, False, signs_differ)
    remainder = apply("where", overshot, apply("add", rest, b), rest)
    nearly = apply("divide", apply("subtract", a, rest), b)
    nearly = apply("where", overshot, apply("subtract", nearly, 1), nearly)
    whole = apply("floor", nearly)
    whole = apply(
        "where", apply("less", 0.5, apply("subtract", nearly, whole)), apply("add", whole, 1), whole
    )
    whole = apply("where", apply("equal", nearly, 0), apply("copysign", 0, plain), whole)
    return (
        apply("where", apply("equal", b, 0), plain, whole),
        apply("where", is_exact, apply("copysign", 0, b), remainder),
    )


def _power(net: Network, x: Ref, exponent: Ref) -> Ref:
    apply = net.apply
    fixed = exponent.node.detail.item() if exponent.node.is_immediate else None
    if fixed == 0:
        return net.constant(np.ones((), x.dtype))
    if x.dtype.kind != "f":
        return _multiplied(net, x, fixed) if fixed and fixed > 0 else apply("pow", x, exponent)
    if fixed and fixed in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        return _multiplied(net, x, int(fixed))
    if fixed == -1:
        return apply("divide", 1, x)
    if fixed == -0.5:  # Unlike a root, a power takes -0 and -inf for their opposites.
        x = apply("where", apply("equal", x, -math.inf), math.inf, apply("add", x, 0))
        return apply("divide", 1, apply("sqrt", x))
    if fixed == 0.5:  # NumPy takes a root for a lone 0.5.
        return apply("sqrt", x)
    if _is_lone(exponent):
        if x.size > 1:
            _leave_to_numpy(net)
        is_half = apply("equal", exponent, 0.5)
        return apply("where", is_half, apply("sqrt", x), apply("pow", x, exponent))
    return apply("pow", x, exponent)


def _multiplied(net: Network, x: Ref, exponent: int) -> Ref:
    if exponent == 1:
        return x
    half = _multiplied(net, x, exponent // 2)
    square = net.apply("multiply", half, half)
    return net.apply("multiply", square, x) if exponent % 2 else square
