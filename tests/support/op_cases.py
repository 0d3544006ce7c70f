"""One or more calls of every op, each with NumPy's way to the same result."""

import ml_dtypes
import numpy as np

from deviced.common.ops import OPS, Op
from deviced.common.ops.op import arrange

_GENERATOR = np.random.default_rng(0)
REAL = _GENERATOR.uniform(0.1, 0.9, (3, 5, 37)).astype("float32")
WHOLE = _GENERATOR.integers(-9, 9, (3, 5, 37)).astype("int32")
HALF, COMPLEX = REAL.astype("float16"), (REAL + 1j * WHOLE).astype("complex64")
STORED = REAL.astype(ml_dtypes.bfloat16)
WIDE = _GENERATOR.normal(size=(130, 70))
LONG = _GENERATOR.integers(-9, 9, (2, 3, 17_000)).astype("int32")
NOTHING = np.zeros((3, 0, 37), "float32")


def _case(name, *operands, **attributes):
    return name, operands, attributes


def _of_ufuncs():
    for name in OPS:
        if isinstance(ufunc := getattr(np, name, None), np.ufunc) and not ufunc.signature:
            x = WHOLE if name.startswith("bitwise") else REAL + (name == "acosh")
            yield _case(name, *[x, abs(x[0, 0])][: ufunc.nin])


UFUNC_CASES = list(_of_ufuncs())
OTHER_CASES = [
    *(_case(name, REAL, axis=1) for name in ["all", "any", "count_nonzero", "max", "min", "mean"]),
    *(_case(name, REAL, axis=-1) for name in ["prod", "sum", "std", "var", "argmax"]),
    _case("argmin", np.where(WHOLE > 7, np.nan, REAL)),
    _case("argmax", WHOLE, axis=0, keepdims=True),
    _case("sum", HALF, axis=2),
    _case("sum", WHOLE, dtype="bool"),
    _case("mean", WHOLE, dtype="int16"),
    _case("mean", NOTHING, axis=1),
    _case("add", NOTHING, 1),
    _case("real", REAL),
    _case("imag", REAL),
    _case("round", REAL, decimals=2),
    _case("round", WHOLE * 7, decimals=-1),
    _case("where", WHOLE > 0, HALF, 2),
    _case("clip", WHOLE.astype("int8"), -300, 4),
    _case("less", WHOLE.astype("int64"), WHOLE.astype("uint64")),
    _case("pow", WHOLE, abs(WHOLE)),
    _case("astype", WIDE, dtype="float16"),
    _case("astype", REAL, dtype="bfloat16"),
    _case("astype", STORED, dtype="float32"),
    _case("cumulative_sum", REAL, axis=1, include_initial=True),
    _case("cumulative_prod", WHOLE.astype("int8"), axis=2),
    _case("matmul", WIDE, WIDE.T),
    _case("matmul", REAL[:, None], REAL.mT),
    _case("matmul", WHOLE[0, 0], WHOLE.mT.astype("int8")),
    _case("matmul", HALF, HALF[0, 0]),
    _case("matmul", WHOLE[0] > 5, WHOLE[0].T > 5),
    _case("matmul", NOTHING.mT, NOTHING),
    _case("matmul", LONG[:, None], LONG.mT.astype("int8")),
    _case("matmul", LONG[0, 0], LONG.mT),
    _case("matmul", LONG > 0, LONG[0, 0] > 0),
    _case("cumulative_sum", LONG.mT.astype("int8"), axis=1, include_initial=True),
    _case("cumulative_prod", LONG | 1, axis=2, dtype="int16"),
    _case("zeros", shape=(2, 3), dtype="complex64"),
    _case("empty", shape=5),
    _case("ones", shape=(), dtype="bfloat16"),
    _case("full", 2.5, shape=(300, 3), dtype="int8"),
    _case("arange", start=0.1, stop=7, step=0.3, dtype="float32"),
    _case("arange", start=9, stop=-9, step=-2),
    _case("linspace", start=-1, stop=2, num=8),
    _case("eye", n_rows=4, n_cols=6, k=1),
    _case("eye", n_rows=7, n_cols=3, k=-2),
    _case("reshape", COMPLEX, shape=(15, 37)),
    _case("expand_dims", REAL, axis=1),
    _case("squeeze", REAL[:1], axis=0),
    _case("permute_dims", WIDE),
    _case("permute_dims", COMPLEX, axes=(2, 0, 1)),
    _case("broadcast_to", STORED[0], shape=(2, 5, 37)),
    _case("flip", WHOLE, axis=(0, 2)),
    _case("slice", REAL, key=np.s_[1:, None, ::-2, 5]),
    _case("concat", REAL, NOTHING, WHOLE[:, :2].astype("int8"), axis=1),
    _case("concat", COMPLEX, COMPLEX[0], axis=None),
    _case("stack", HALF, HALF + 1, axis=2),
    _case("take", REAL, WHOLE[0, :2], axis=2),
    _case("take", COMPLEX.astype("complex128"), np.uint8([4, 0]), axis=1),
    _case("sort", REAL, axis=1, descending=True),
    _case("argsort", WHOLE),
    _case("top_k", WHOLE, k=3),
    *(_case(name, REAL) for name in ["rfft", "ihfft", "rfftn", "fftshift", "ifftshift"]),
    *(_case(name, COMPLEX) for name in ["fft", "ifft", "irfft", "hfft", "fftn", "ifftn", "irfftn"]),
    _case("multiply", COMPLEX, 2j),
    _case("abs", COMPLEX),
    _case("var", COMPLEX, axis=2, correction=1),
    _case("matmul", COMPLEX, COMPLEX.mT),
]
CASES = UFUNC_CASES + OTHER_CASES


def title(case):
    return "-".join([case[0], *(str(x.dtype) for x in case[1] if isinstance(x, np.ndarray))])


def op_of(case):
    name, operands, attributes = case
    return Op(name, *arrange(OPS[name], operands, attributes := dict(attributes)), **attributes)


def need_of(case):
    """Returns the feature that a device may lack for this case, if any."""
    name, (op,) = case[0], [op_of(case)]
    specs = [each for each in (*op.operands, *op.outputs) if hasattr(each, "shape")]
    if "sort" in name or name == "top_k":
        return "sort"
    if "fft" in name:
        return None if name.endswith("shift") else "fft"
    computes = not OPS[name].does_no_arithmetic
    return "complex" if computes and any(each.dtype.kind == "c" for each in specs) else None


def in_plain_numpy(name, operands, attributes):
    match name:
        case "concat" | "stack":
            return getattr(np, name)(operands, **attributes)
        case "astype":
            return operands[0].astype(attributes["dtype"])
        case "empty" | "full":
            return np.full(attributes["shape"], *operands or [0.0], attributes.get("dtype"))
        case "eye":
            return np.eye(*attributes.values())
        case "slice":
            return operands[0][attributes["key"]]
        case "sort":
            return -np.sort(-operands[0], attributes["axis"])
        case "argsort":
            return np.argsort(*operands, stable=True)
        case "top_k":
            order = np.argsort(-operands[0], stable=True)[..., : attributes["k"]]
            return np.take_along_axis(operands[0], order, -1), order
    return getattr(np.fft if "fft" in name else np, name)(*operands, **attributes)
