"""One kernel's text, and the convention by which it takes its arguments."""

import contextlib
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from deviced_server.fusion.clike.expressions import DType, type_of
from deviced_server.fusion.clike.prelude import PRELUDE

THREADS = 256


class KernelSource(NamedTuple):
    """Each array comes as a buffer and an offset in bytes, and each scalar by value.

    A kernel that can fault takes one more buffer, of two 64-bit words.
    """

    name: str
    text: str
    blocks: int
    scalars: frozenset[int]
    can_fault: bool
    uses_double: bool


def module(dialect: str, kernels: Iterable[KernelSource]) -> str:
    return "\n".join([dialect, PRELUDE, *{each.name: each.text for each in kernels}.values()])


class Writer:
    """The arguments are named a0, a1 and so on, and `index` is a type that holds any offset."""

    def __init__(self, largest_index: int) -> None:
        self._lines = [f"  typedef {'i32' if largest_index < 1 << 30 else 'i64'} index;"]
        self._depth = 1

    def line(self, *lines: str) -> None:
        self._lines += ["  " * self._depth + each for each in lines]

    @contextlib.contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".strip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def share_out(self, name: str, count: int, each: int = 1) -> None:
        """Declares the first of this thread's `each` items, and ends a thread that has none."""
        self.line(f"const index {name} = ((index)BLOCK * {THREADS} + THREAD) * {each};")
        self.line(f"if ({name} >= {count}) return;")

    def unravel(self, flat: str, sizes: Sequence[int], names: Sequence[str]) -> None:
        """Declares the position along each axis, of a point that is numbered in C order."""
        for axis, name in enumerate(names):
            step = math.prod(sizes[axis + 1 :])
            position = flat if step == 1 else f"{flat} / {step}"
            self.line(f"const index {name} = {position}{f' % {sizes[axis]}' if axis else ''};")

    def finish(
        self, dtypes: Sequence[DType], blocks: int, scalars: frozenset[int] = frozenset()
    ) -> KernelSource:
        parameters, pointers = [], []
        for n, kind in enumerate(map(type_of, dtypes)):
            if n in scalars:
                parameters.append(f"{kind} a{n}")
            else:
                parameters.append(f"GLOBAL u8* buffer{n}, u64 offset{n}")
                pointers.append(f"  GLOBAL {kind}* a{n} = (GLOBAL {kind}*)(buffer{n} + offset{n});")
        body = "\n".join([*pointers, *self._lines])
        if can_fault := "fault[" in body:
            parameters.append("GLOBAL i64* fault")
        rest = f"({', '.join(parameters)}) {{\n{body}\n}}\n"
        # Equal kernels get equal names, and are compiled once.
        name = f"kernel_{hashlib.sha256(rest.encode()).hexdigest()[:16]}"
        text = f"KERNEL({THREADS}) {name}{rest}"
        return KernelSource(name, text, blocks, scalars, can_fault, "f64" in rest)


def offset(start: int, strides: Sequence[int], names: Sequence[str]) -> str:
    terms = (x if n == 1 else f"{x} * {n}" for n, x in zip(strides, names, strict=True) if n)
    return " + ".join([*terms, *[str(start)] * bool(start)]) or "0"


def blocks_for(threads: int) -> int:
    return -(-threads // THREADS)
