"""Writes one function of LLVM IR as text, which is much quicker than llvmlite's builder."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

BOOL, BYTE, INDEX = np.dtype(bool), np.dtype("u1"), np.dtype("i8")
NON_TEMPORAL, UNLIKELY = "!0", "!1"
METADATA = '!0 = !{i32 1}\n!1 = !{!"branch_weights", i32 1, i32 2000}'

Operand: TypeAlias = "Lanes | float"


@functools.cache
def type_name(dtype: np.dtype[Any], width: int = 1) -> str:
    if dtype.kind == "f":
        element = "float" if dtype.itemsize == 4 else "double"
    else:
        element = "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    return element if width == 1 else f"<{width} x {element}>"


def _binary(on_floats: str, on_integers: str, order: int = 1) -> "Callable[[Any, Operand], Lanes]":
    def operate(self: "Lanes", other: Operand) -> "Lanes":
        a, b = self.code.align(self, other)[::order]
        name = on_floats if a.dtype.kind == "f" else on_integers
        return self.code.assign(f"{name} {a}, {b.name}", a.dtype, a.width)

    return operate


def _comparison(on_floats: str, on_integers: str) -> "Callable[[Any, Operand], Lanes]":
    def compare(self: "Lanes", other: Operand) -> "Lanes":
        a, b = self.code.align(self, other)
        signedness = "" if on_integers in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u"
        test = f"fcmp {on_floats}" if a.dtype.kind == "f" else f"icmp {signedness}{on_integers}"
        return self.code.assign(f"{test} {a}, {b.name}", BOOL, a.width)

    return compare


class Lanes:
    """A vector in a register, or with a width of 1, a scalar. Its operators write instructions."""

    __slots__ = ("code", "dtype", "name", "number", "width")

    def __init__(self, code: "Code", name: str, dtype: np.dtype[Any], width: int) -> None:
        self.code, self.name, self.dtype, self.width = code, name, dtype, width
        self.number: float | None = None  # If it is a constant.

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.width)} {self.name}"

    __add__, __radd__ = _binary("fadd", "add"), _binary("fadd", "add", -1)
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", -1)
    __mul__, __rmul__ = _binary("fmul", "mul"), _binary("fmul", "mul", -1)
    __truediv__, __rtruediv__ = _binary("fdiv", "sdiv"), _binary("fdiv", "sdiv", -1)
    __floordiv__, __mod__ = _binary("", "udiv"), _binary("", "urem")
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "lshr")
    shift_signed = _binary("", "ashr")
    # All are false beside a NaN, except `differs`.
    __lt__, __le__ = _comparison("olt", "lt"), _comparison("ole", "le")
    __gt__, __ge__ = _comparison("ogt", "gt"), _comparison("oge", "ge")
    equals, differs = _comparison("oeq", "eq"), _comparison("une", "ne")

    def __neg__(self) -> "Lanes":
        if self.dtype.kind == "f":
            return self.code.assign(f"fneg {self}", self.dtype, self.width)
        return 0 - self

    def __invert__(self) -> "Lanes":
        return self ^ (1 if self.dtype == BOOL else -1)

    def __abs__(self) -> "Lanes":
        return self.intrinsic("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def select(self, chosen: Operand, otherwise: Operand) -> "Lanes":
        a, b = self.code.align(chosen, otherwise, width=self.width)
        return self.code.assign(f"select {self}, {a}, {b}", a.dtype, a.width)

    def fma(self, factor: Operand, addend: Operand) -> "Lanes":
        """self * factor + addend, rounded once."""
        return self.intrinsic("fma", factor, addend)

    def intrinsic(self, name: str, *others: Operand) -> "Lanes":
        first, *_ = operands = self.code.align(self, *others)
        return self.code.call(f"llvm.{name}.{first.mangled}", first.dtype, first.width, operands)

    def cast(self, instruction: str, dtype: np.dtype[Any]) -> "Lanes":
        return self.code.assign(
            f"{instruction} {self} to {type_name(dtype, self.width)}", dtype, self.width
        )

    def view(self, dtype: np.dtype[Any]) -> "Lanes":
        return self.cast("bitcast", dtype)

    @property
    def bits(self) -> "Lanes":
        return self.view(np.dtype(f"i{self.dtype.itemsize}"))

    @property
    def mangled(self) -> str:
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        return element if self.width == 1 else f"v{self.width}{element}"

    def any(self) -> "Lanes":
        if self.width == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.v{self.width}i1", BOOL, 1, [self])

    def lane(self, position: int) -> "Lanes":
        if self.width == 1:
            return self
        return self.code.assign(f"extractelement {self}, i32 {position}", self.dtype, 1)

    def shuffle(self, positions: Sequence[int], other: Operand = 0) -> "Lanes":
        """Picks lanes from this vector followed by the other."""
        if len(positions) == 1:
            return self.lane(positions[0])
        a, b = self.code.align(self, other)
        if a.width == 1:
            return self.code.gather([(a, b)[each] for each in positions])
        mask = f"<{len(positions)} x i32> <i32 {', i32 '.join(map(str, positions))}>"
        return self.code.assign(f"shufflevector {a}, {b}, {mask}", a.dtype, len(positions))

    def widen(self, width: int) -> "Lanes":
        if self.width == width:
            return self
        if self.number is not None:
            return self.code.constant(self.number, self.dtype, width)
        vector = type_name(self.dtype, width)
        first = self.code.assign(f"insertelement {vector} poison, {self}, i32 0", self.dtype, width)
        splat = f"shufflevector {first}, {vector} poison, <{width} x i32> zeroinitializer"
        return self.code.assign(splat, self.dtype, width)


class Code:
    def __init__(self) -> None:
        self.declarations: set[str] = set()
        self._buffers: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"

    def function(self, name: str, parameters: str) -> str:
        head = f"define void @{name}({parameters}) nounwind {{\nentry:"
        return "\n".join([head, *self._buffers, *self._lines, "ret void\n}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def register(self, instruction: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def assign(self, instruction: str, dtype: np.dtype[Any], width: int) -> Lanes:
        return Lanes(self, self.register(instruction), dtype, width)

    def constant(self, number: float, dtype: np.dtype[Any] = INDEX, width: int = 1) -> Lanes:
        if dtype.kind == "f":
            text = f"0x{struct.pack('>d', dtype.type(number)).hex()}"
        else:
            text = str(int(number))
        text = text if width == 1 else f"splat ({type_name(dtype)} {text})"
        constant = Lanes(self, text, dtype, width)
        constant.number = number
        return constant

    def align(self, *operands: Operand, width: int = 1) -> list[Lanes]:
        """Gives scalars the width of the vectors beside them, and Python numbers the type too."""
        for each in operands:
            if isinstance(each, Lanes):
                dtype, width = each.dtype, max(width, each.width)
        return [
            x.widen(width) if isinstance(x, Lanes) else self.constant(x, dtype, width)
            for x in operands
        ]

    def call(self, name: str, dtype: np.dtype[Any], width: int, operands: Sequence[Lanes]) -> Lanes:
        result = type_name(dtype, width)
        types = ", ".join([type_name(each.dtype, each.width) for each in operands])
        self.declarations.add(f"declare {result} @{name}({types})")
        return self.assign(f"call {result} @{name}({', '.join(map(str, operands))})", dtype, width)

    def gather(self, scalars: Sequence[Lanes]) -> Lanes:
        vector = Lanes(self, "poison", scalars[0].dtype, len(scalars))
        for position, each in enumerate(scalars):
            vector = self.assign(
                f"insertelement {vector}, {each}, i32 {position}", each.dtype, len(scalars)
            )
        return vector

    # Memory

    def buffer(self, dtype: np.dtype[Any], count: int) -> str:
        name = f"%buffer{len(self._buffers)}"
        self._buffers.append(f"{name} = alloca [{count * dtype.itemsize} x i8], align 64")
        return name

    def address(self, base: str, dtype: np.dtype[Any], offset: "Lanes | int") -> str:
        steps = offset if isinstance(offset, Lanes) else f"i64 {offset}"
        return self.register(f"getelementptr i{8 * dtype.itemsize}, ptr {base}, {steps}")

    def load(self, address: str, dtype: np.dtype[Any], width: int = 1) -> Lanes:
        return self.assign(f"load {type_name(dtype, width)}, ptr {address}, align 1", dtype, width)

    def store(self, address: str, value: Lanes, options: str = "align 1") -> None:
        self.do(f"store {value}, ptr {address}, {options}")

    # Control

    def loop(
        self,
        start: "Lanes | int",
        stop: "Lanes | int",
        body: Callable[..., Sequence[Lanes] | None],
        carried: Sequence[Lanes] = (),
    ) -> list[Lanes]:
        """Calls `body(counter, *carried)` to write a loop that runs at least once.

        The body returns the values to carry into the next turn, and this returns the last ones.
        """
        first = start if isinstance(start, Lanes) else self.constant(start)
        if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
            return list(body(first, *carried) or ())
        before, head = self._block, self._enter_new_block()
        at, initial = len(self._lines), [first, *carried]
        phis = [self.assign("", each.dtype, each.width) for each in initial]
        results = list(body(*phis) or ())
        following = phis[0] + 1
        for place, (phi, old, new) in enumerate(
            zip(phis, initial, [following, *results], strict=True)
        ):
            kind = type_name(phi.dtype, phi.width)
            self._lines[at + place] += (
                f"phi {kind} [{old.name}, %{before}], [{new.name}, %{self._block}]"
            )
        self._enter_new_block(f"br {following < stop}, label %{head}, label %{{}}")
        return results

    def when(
        self, condition: Lanes, body: Callable[[], Any], otherwise: Lanes | None = None
    ) -> Any:
        """With `otherwise`, the body is a rare correction of it. Returns the value that holds."""
        before, after = self._block, f"after{len(self._lines)}"
        weights = f", !prof {UNLIKELY}" if otherwise else ""
        self._enter_new_block(f"br {condition}, label %{{}}, label %{after}{weights}")
        result, last = body(), self._block
        self._lines += [f"br label %{after}", f"{after}:"]
        self._block = after
        if otherwise is None:
            return None
        choices = f"[{otherwise.name}, %{before}], [{result.name}, %{last}]"
        return self.assign(
            f"phi {type_name(result.dtype, result.width)} {choices}", result.dtype, result.width
        )

    def repeat(self, body: Callable[[Callable[[Lanes], None]], None]) -> None:
        """Writes a loop whose body calls `go_on_if(condition)` once, to say when it ends."""
        head = self._enter_new_block()

        def go_on_if(condition: Lanes) -> None:
            self._enter_new_block(f"br {condition}, label %{{}}, label %{head}.end")

        body(go_on_if)
        self._lines += [f"br label %{head}", f"{head}.end:"]
        self._block = f"{head}.end"

    def _enter_new_block(self, branch: str = "br label %{}") -> str:
        self._block = f"block{len(self._lines)}"
        self._lines += [branch.format(self._block), f"{self._block}:"]
        return self._block
