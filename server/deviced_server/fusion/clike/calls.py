"""Kernels for the ops that do not fuse and need no library: joins, take, shifts, scans, matmul."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from deviced.common.ops import Op
from deviced_server.fusion import indices, scalar_ops
from deviced_server.fusion.clike import expressions, nests
from deviced_server.fusion.clike.expressions import (
    BAD_INDEX,
    DType,
    convert,
    literal,
    loaded,
    type_of,
)
from deviced_server.fusion.clike.source import THREADS, KernelSource, Writer, blocks_for, offset
from deviced_server.fusion.lowering import LOAD, Access, LoopNest, Store, Value
from deviced_server.fusion.program import Call, Place, View

# A block of 16 x 16 threads takes 64 x 64 results, and 16 of their products at a time.
_SIDE, _EACH, _DEPTH = 16, 4, 16


class Launch(NamedTuple):
    kernel: KernelSource
    arguments: tuple[Place, ...]


def launches_for(call: Call) -> list[Launch] | None:
    """Returns None for an op that only a library can do."""
    op = call.op
    views: list[Any] = [*call.operands, *call.results]
    if not any(each.nbytes for each in op.outputs):
        return []
    *operands, result = views
    dtypes = {each.spec.dtype for each in views if isinstance(each, View)}
    is_complex = any(each.kind == "c" for each in dtypes)
    if op.name == "take":
        kernel = _take(op, *views)
    elif op.name in ("fftshift", "ifftshift"):
        kernel = _shift(op)
    elif op.name in ("astype", "concat", "stack") and (len(dtypes) == 1 or not is_complex):
        return list(_join(op, operands, result))
    elif op.name in ("cumulative_sum", "cumulative_prod") and not is_complex:
        kernel = _scan(op, *views)
    elif op.name == "matmul" and not is_complex:
        kernel = _matmul(*views)
    else:
        return None
    return [Launch(kernel, tuple(each.place for each in views))]


def _strides(view: View) -> tuple[int, ...]:
    """In elements."""
    if view.strides is None:
        return indices.contiguous_strides(view.spec.shape)
    return tuple(each // view.spec.dtype.itemsize for each in view.strides)


def _read(view: View, element: str, dtype: DType) -> str:
    return convert(loaded(element, view.spec.dtype), view.spec.dtype, dtype)


def _as_words(dtype: DType) -> tuple[DType, int]:
    """Returns the type and number of the integers in which any element can be moved."""
    size = min(dtype.itemsize, 8)
    return np.dtype(f"u{size}"), dtype.itemsize // size


def _join(op: Op, parts: list[View], result: View) -> Iterator[Launch]:
    """Each part's start is an argument, so parts of one shape share a kernel."""
    axis, start = op.attributes.get("axis"), 0
    for part in parts:
        shape, target = part.spec.shape, _strides(result)
        if axis is None:
            target, length = indices.contiguous_strides(shape), part.spec.size
        elif op.name == "stack":
            target, length = target[:axis] + target[axis + 1 :], target[axis]
        else:
            length = shape[axis] * target[axis]
        place = Place(result.place.slot, result.place.offset + start * result.spec.dtype.itemsize)
        if part.spec.size:
            yield Launch(_copy(part, result.spec.dtype, target), (part.place, place))
        start += length


def _copy(part: View, dtype: DType, target: tuple[int, ...]) -> KernelSource:
    sizes, source, given = part.spec.shape, _strides(part), part.spec.dtype
    if given == dtype:
        dtype, words = _as_words(dtype)
        given = dtype
        if words > 1:  # An element's words are a further axis.
            sizes = (*sizes, words)
            source, target = ((*(words * n for n in each), 1) for each in (source, target))
    values = Value(LOAD, given, (), Access(0, 0, source)), Value("convert", dtype, (0,))
    return nests.emit(
        LoopNest(sizes, len(sizes), values, (Store(Access(1, 0, target), 1),)), is_aligned=False
    )


def _take(op: Op, x: View, chosen: View, result: View) -> KernelSource:
    axis, (word, words) = op.attributes["axis"], _as_words(x.spec.dtype)
    size, inner = x.spec.shape[axis], math.prod(x.spec.shape[axis + 1 :]) * words
    points = result.spec.size * words
    out = Writer(max(points, x.spec.size * words))
    out.share_out("point", points)
    out.unravel("point", (0, chosen.spec.size, inner), ("before", "which", "after"))
    lowest = -size if chosen.spec.dtype.kind == "i" else 0
    out.line(
        "const i64 at = a1[which];",
        f"if (at < {lowest} || at >= {size}) {{ fault[0] = {BAD_INDEX}; fault[1] = at; return; }}",
        f"a2[point] = a0[(before * {size} + (at < 0 ? at + {size} : at)) * {inner} + after];",
    )
    return out.finish([word, chosen.spec.dtype, word], blocks_for(points))


def _shift(op: Op) -> KernelSource:
    ((shape, dtype, _),) = op.outputs
    word, words = _as_words(dtype)
    points = math.prod(sizes := (*shape, words))
    out = Writer(2 * points)
    out.share_out("point", points)
    out.unravel("point", sizes, sources := [f"i{axis}" for axis in range(len(sizes))])
    for axis in op.attributes["axes"]:
        half = (sizes[axis] + (op.name == "fftshift")) // 2
        sources[axis] = f"(i{axis} + {half}) % {sizes[axis]}"
    out.line(f"a1[point] = a0[{offset(0, indices.contiguous_strides(sizes), sources)}];")
    return out.finish([word, word], blocks_for(points))


def _arithmetic(name: str, dtype: DType) -> tuple[str, DType]:
    """Returns the scalar op that adds or multiplies in this type, and the type that it takes."""
    if dtype.kind == "b":
        return scalar_ops.OF_BOOLS[name], dtype
    return name, np.dtype(np.float32) if scalar_ops.is_half(dtype) else dtype


def _scan(op: Op, x: View, result: View) -> KernelSource:
    """A thread takes each line, in NumPy's order."""
    axis, dtype = op.attributes["axis"], result.spec.dtype
    skip = int(op.attributes["include_initial"])
    name, working = _arithmetic("add" if op.name == "cumulative_sum" else "multiply", dtype)
    length, inner = result.spec.shape[axis] - skip, math.prod(result.spec.shape[axis + 1 :])
    lines = x.spec.size // length
    out = Writer(result.spec.size)
    out.share_out("line", lines)
    out.line(f"a0 += line / {inner} * {length * inner} + line % {inner};")
    out.line(f"a1 += line / {inner} * {(length + skip) * inner} + line % {inner};")
    out.line(
        f"{type_of(dtype)} total = {literal(op.name == 'cumulative_prod', dtype)};",
        "a1[0] = total;",
    )
    with out.block(f"for (index k = 0; k < {length}; k++)"):
        out.line(
            f"const {type_of(dtype)} term = {_read(x, f'a0[k * {inner}]', dtype)};",
            f"const {type_of(working)} a = {convert('total', dtype, working)};",
            f"const {type_of(working)} b = {convert('term', dtype, working)};",
            f"const {type_of(working)} both = {expressions.apply(name, working, 'a', 'b')};",
            f"a1[(k + {skip}) * {inner}] = total = k ? {convert('both', working, dtype)} : term;",
        )
    return out.finish([x.spec.dtype, dtype], blocks_for(lines))


def _matmul(a: View, b: View, result: View) -> KernelSource:
    dtype, tile = result.spec.dtype, _SIDE * _EACH
    (add, working), (multiply, _) = _arithmetic("add", dtype), _arithmetic("multiply", dtype)
    kind = type_of(working)
    # A vector is a matrix of one row on the left, and of one column on the right.
    axes_a, axes_b = (list(zip(x.spec.shape, _strides(x), strict=True)) for x in (a, b))
    *batch_a, (rows, row_step), (depth, depth_step_a) = [(1, 0)] * (a.spec.ndim == 1) + axes_a
    *batch_b, (_, depth_step_b), (columns, column_step) = axes_b + [(1, 0)] * (b.spec.ndim == 1)
    batch = np.broadcast_shapes(*([size for size, _ in each] for each in (batch_a, batch_b)))
    counts = (*batch, -(-rows // tile), -(-columns // tile))
    names = [f"b{axis}" for axis in range(len(batch))]

    reach = (sum(size * step for size, step in each) for each in (axes_a, axes_b))
    out = Writer(max(result.spec.size, *reach))
    out.line(f"SHARED {kind} tile0[{_DEPTH}][{tile + 1}], tile1[{_DEPTH}][{tile + 1}];")
    out.unravel("(index)BLOCK", counts, [*names, "down", "across"])
    for n, axes in enumerate((batch_a, batch_b)):
        steps = [0] * (len(batch) - len(axes)) + [step * (size > 1) for size, step in axes]
        out.line(f"a{n} += {offset(0, steps, names)};")
    out.line(f"a2 += (index)BLOCK / {counts[-2] * counts[-1]} * {rows * columns};")
    out.line(
        f"const int x = THREAD % {_SIDE}, y = THREAD / {_SIDE};",
        f"{kind} sums[{_EACH}][{_EACH}] = {{{{0}}}};",
    )
    each_sum = " ".join(f'_Pragma("unroll") for (int {x} = 0; {x} < {_EACH}; {x}++)' for x in "ij")
    with out.block(f"for (index start = 0; start < {depth}; start += {_DEPTH})"):
        sides = [
            (a, "down", rows, row_step, depth_step_a),
            (b, "across", columns, column_step, depth_step_b),
        ]
        for n, (view, block, size, step, depth_step) in enumerate(sides):
            with out.block(f"for (int e = THREAD; e < {_DEPTH * tile}; e += {THREADS})"):
                # Neighbouring threads follow whichever axis is contiguous.
                k, t = (
                    (f"e % {_DEPTH}", f"e / {_DEPTH}")
                    if depth_step == 1
                    else (f"e / {tile}", f"e % {tile}")
                )
                element = _read(view, f"a{n}[at * {step} + (start + k) * {depth_step}]", working)
                out.line(
                    f"const int k = {k}, t = {t};",
                    f"const index at = {block} * {tile} + t;",
                    f"tile{n}[k][t] = at < {size} && start + k < {depth} ? {element} : 0;",
                )
        out.line("BARRIER;")
        with out.block(f"for (int k = 0; k < {_DEPTH}; k++) {each_sum}"):
            out.line(f"const {kind} a = tile0[k][y + i * {_SIDE}], b = tile1[k][x + j * {_SIDE}];")
            if working.kind == "f":
                out.line("sums[i][j] = fma(a, b, sums[i][j]);")
            else:
                product = expressions.apply(multiply, working, "a", "b")
                total = expressions.apply(add, working, "sums[i][j]", "product")
                out.line(f"const {kind} product = {product};", f"sums[i][j] = {total};")
        out.line("BARRIER;")
    with out.block(each_sum):
        out.line(
            f"const index row = down * {tile} + y + i * {_SIDE};",
            f"const index column = across * {tile} + x + j * {_SIDE};",
            f"if (row < {rows} && column < {columns})",
            f"  a2[row * {columns} + column] = {convert('sums[i][j]', working, dtype)};",
        )
    return out.finish([a.spec.dtype, b.spec.dtype, dtype], math.prod(counts))
