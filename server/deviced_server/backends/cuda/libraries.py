"""The ops that CuPy runs: cuBLAS, cuFFT, sorting, scans, and arithmetic on complex numbers."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np

from deviced.common.errors import Unimplemented
from deviced.common.ops import Op, Placement
from deviced.common.spec import Spec
from deviced_server.backends.accelerator.platform import no_kernel_for
from deviced_server.backends.driver import Slots
from deviced_server.fusion.program import Call, View

_MOST_IDLE_SCRATCH = _MOST_PLAN_BYTES = 256 << 20
_RENAMED = {"cumulative_sum": "cumsum", "cumulative_prod": "cumprod"}


class Scratch:
    """The memory that CuPy takes for itself.

    Its own pool has an arena for each stream, which outlives the stream. This has one for each
    thread, which is as safe, because a thread waits for its command before it takes another.
    """

    def __init__(self) -> None:
        self._pools: dict[int, Any] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if (thread := threading.get_ident()) not in self._pools:
            self._pools[thread] = cupy.cuda.MemoryPool()
        pool = self._pools[thread]

        def allocate(nbytes: int) -> Any:
            with cupy.cuda.Stream.null:
                return pool.malloc(nbytes)

        with cupy.cuda.using_allocator(allocate):
            yield
        idle = (each.free_bytes() for each in list(self._pools.values()))
        if pool.total_bytes() and sum(idle) > _MOST_IDLE_SCRATCH:
            pool.free_all_blocks()

    def trim(self) -> None:
        for pool in list(self._pools.values()):
            pool.free_all_blocks()


def is_quicker(op: Op) -> bool:
    """Our own kernels keep the types for which CuPy has no fast path, or another result."""
    arrays = [each for each in (*op.operands, *op.outputs) if isinstance(each, Spec)]
    if op.name in _RENAMED:
        return op.outputs[0].dtype.char in "efdilIL" and not any(x.is_for_storage for x in arrays)
    is_usual = all(each.dtype.char in "efdil" for each in arrays)
    return is_usual and op.name == "matmul" and op.outputs[0].dtype.kind == "f"


def function_for(call: Call) -> Callable[[Slots], None]:
    op, operands, results = call
    if any(isinstance(each, Spec) and each.is_for_storage for each in (*op.operands, *op.outputs)):
        raise Unimplemented(f"{op}: convert bfloat16 to float32 first", "UNSUPPORTED")
    compute = _in_cupy(op)

    def run(slots: Slots) -> None:
        arguments, outs = ([_resolve(slots, each) for each in x] for x in (operands, results))
        if op.name == "matmul" and outs[0].size > 1:
            cupy.matmul(*arguments, out=outs[0])
            return
        made = compute(*arguments)
        for out, each in zip(outs, made if len(outs) > 1 else [made], strict=True):
            cupy.copyto(out, cupy.asarray(each), casting="unsafe")

    return run


def _in_cupy(op: Op) -> Callable[..., Any]:
    name, given = op.name, op.attributes
    if "fft" in name:
        return partial(_transform, getattr(cupy.fft, name), op.outputs[0].dtype, given)
    match name:
        case "matmul":  # For one result, CuPy would round each product to float16.
            wide = np.promote_types(op.outputs[0].dtype, np.float32)
            return lambda a, b: a.astype(wide, copy=False) @ b.astype(wide, copy=False)
        case "logical_and" | "logical_or" | "logical_xor" | "logical_not":  # No complex loop.
            return lambda *parts: getattr(cupy, name)(*(each != 0 for each in parts))
        case "where":
            return lambda condition, a, b: cupy.where(cupy.asarray(condition), a, b)
        case "sort":
            return lambda x: _sorted(x, given["axis"], given["descending"])
        case "argsort":
            return lambda x: _order(x, given["axis"], given["descending"])
        case "top_k":
            return lambda x: _top(x, given["k"], given["axis"], given["mode"] == "largest")
        case "cumulative_sum" | "cumulative_prod":
            return partial(_scan, op)
        case "astype" | "full":
            return lambda x: x  # The copy into the result converts and broadcasts.
        case "concat" | "stack":
            join = cupy.concatenate if name == "concat" else cupy.stack
            return lambda *parts: join(parts, given["axis"])
        case "arange" | "linspace" | "eye":  # Complex ones, which are rare enough for the host.
            return op.plan.compute
        case "count_nonzero":
            return lambda x: (x != 0).sum(**given)
        case "std" | "var":
            given["ddof"] = given.pop("correction")
    if (function := getattr(cupy, name, None)) is None:
        raise no_kernel_for(op)
    return partial(function, **given) if op.plan.placement is Placement.FRESH else function


def _resolve(slots: Slots, view: View | int) -> Any:
    if isinstance(view, int):
        return slots[view]
    (slot, offset), (shape, dtype, _), strides = view
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(slots[slot].handle, offset), strides)


def _transform(function: Any, result: np.dtype[Any], given: dict[str, Any], x: Any) -> Any:
    if "norm" in given and x.dtype.kind != "c":  # NumPy transforms integers in double precision.
        x = x.astype(np.promote_types(np.finfo(result).dtype, np.float32), copy=False)
    transformed = function(x, **given)
    # The plans are this thread's own, and it runs one command at a time, so streams share none.
    # Given a bound, the cache would raise for a larger plan.
    if (plans := cupy.fft.config.get_plan_cache()).get_curr_memsize() > _MOST_PLAN_BYTES:
        plans.clear()
    return transformed


def _sorted(x: Any, axis: int, descending: bool) -> Any:
    return (
        cupy.take_along_axis(x, _order(x, axis, True), axis) if descending else cupy.sort(x, axis)
    )


def _order(x: Any, axis: int, descending: bool) -> Any:
    """CuPy's sort is stable. Flipping before and after keeps it so when it descends."""
    if descending:
        return x.shape[axis] - 1 - cupy.flip(cupy.argsort(cupy.flip(x, axis), axis), axis)
    return cupy.argsort(x, axis)


def _top(x: Any, k: int, axis: int, largest: bool) -> tuple[Any, Any]:
    indices = _order(x, axis, largest)[(slice(None),) * axis + (slice(k),)]
    return cupy.take_along_axis(x, indices, axis), indices


def _scan(op: Op, x: Any) -> Any:
    axis, (result,) = op.attributes["axis"], op.outputs
    scanned = getattr(cupy, _RENAMED[op.name])(cupy.atleast_1d(x), axis, result.dtype)
    if not op.attributes["include_initial"]:
        return scanned
    shape = (*result.shape[:axis], 1, *result.shape[axis + 1 :])
    first = cupy.full(shape, int(op.name == "cumulative_prod"), result.dtype)
    return cupy.concatenate([first, scanned], axis)
