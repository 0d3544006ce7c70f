"""A kernel in a device's own language: its descriptor, and the rules for launching it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from deviced.common import limits
from deviced.common.errors import InvalidArgument
from deviced.common.spec import Spec, dtype_from_proto
from deviced.v1 import primitive_pb2 as pb
from deviced.v1.device_pb2 import DeviceDescription

DEFAULT_TIMEOUT_SECONDS = 60.0

_IDENTIFIER = r"[A-Za-z_]\w*"
_NAME = re.compile(rf"{_IDENTIFIER}(::{_IDENTIFIER})*( *<[\w :,<>*+-]*>)?", re.ASCII)
_MACRO = re.compile(rf"{_IDENTIFIER}(\([\w, .]*\))?", re.ASCII)
_HEADER = re.compile(r"\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,7}", re.ASCII)
_MAX_BLOCKS = (2**31 - 1, 65_535, 65_535)


class Kernel:
    """`Kernel(source, "scale")`, in CUDA C++ or OpenCL C. In CUDA the name may be "scale<float>".

    `defines` gives macros, and `headers` the text of files that the source may include.
    """

    def __init__(
        self,
        source: str,
        name: str,
        *,
        defines: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name.strip() if isinstance(name, str) else name
        self.defines = {key: _macro_text(key, value) for key, value in (defines or {}).items()}
        _check("a kernel's name", self.name, _NAME)
        for path in headers or {}:
            _check("a header's relative path", path, _HEADER)
        self.source = _program_text("the source", source)
        self.headers = {path: _program_text(path, text) for path, text in (headers or {}).items()}
        self.proto = pb.PrimitiveDescriptor(
            kernel=pb.KernelDescriptor(
                source=self.source, name=self.name, defines=self.defines, headers=self.headers
            )
        )
        self.key = self.proto.SerializeToString(deterministic=True)
        limits.check_count("bytes of source", len(self.key), limits.MAX_SOURCE_BYTES)

    @property
    def title(self) -> str:
        """The descriptor in one line."""
        return f"kernel {self.name}"

    def preprocessed(self, file_name: str) -> str:
        """Returns the source after its macros, with its own line numbers."""
        macros = (f"#define {key} {value}" for key, value in sorted(self.defines.items()))
        return "\n".join([*macros, f'#line 1 "{file_name}"', self.source, ""])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    @classmethod
    def from_proto(cls, kernel: pb.KernelDescriptor) -> Self:
        return cls(kernel.source, kernel.name, defines=kernel.defines, headers=kernel.headers)


class Parameter(NamedTuple):
    """What a kernel takes at one position, as far as its compiler tells."""

    kind: str  # "value", "read" (a pointer to const), "write" or "shared"
    dtype: np.dtype[Any] | None
    size_bytes: int

    @classmethod
    def from_proto(cls, parameter: pb.KernelParameter) -> Self:
        kind = pb.ParameterKind.Name(parameter.kind).removeprefix("PARAMETER_KIND_").lower()
        dtype = dtype_from_proto(parameter.dtype) if parameter.dtype else None
        return cls(kind, dtype, parameter.size_bytes)

    def check_array(self, position: int, spec: Spec, *, is_result: bool) -> None:
        if self.kind == "value":
            raise mismatch(position, f"takes a value, and is given {spec}")
        if is_result and self.kind == "read":
            raise mismatch(position, "points to const, so it can be no result")
        # OpenCL has no pointers to bool, and C's char says nothing of its sign.
        are_bytes = self.dtype is not None and self.dtype.itemsize == spec.dtype.itemsize == 1
        if self.dtype is not None and self.dtype != spec.dtype and not are_bytes:
            raise mismatch(position, f"points to {self.dtype}, and is given {spec}")

    def check_value(self, position: int, nbytes: int) -> None:
        if self.kind != "value":
            raise mismatch(position, "takes an array, and is given a value")
        if not nbytes or self.size_bytes not in (0, nbytes):
            raise mismatch(
                position, f"takes {self.size_bytes or 'some'} bytes, and is given {nbytes}"
            )


def taking_arguments(
    parameters: Sequence[Parameter], count: int, shared_bytes: int
) -> list[Parameter]:
    """Returns the parameters that take an argument, of which there must be `count`."""
    taking = [each for each in parameters if each.kind != "shared"]
    if len(taking) < len(parameters) and not shared_bytes:
        raise InvalidArgument(
            "the kernel has a __local pointer, so give shared_bytes", "BAD_LAUNCH"
        )
    if len(taking) != count:
        message = f"the kernel takes {len(taking)} arguments, and is given {count}"
        raise InvalidArgument(message, "OPERAND_MISMATCH")
    return taking


def check_geometry(
    grid: Sequence[int],
    block: Sequence[int],
    shared_bytes: int,
    timeout: float,
    device: DeviceDescription | Any,
) -> None:
    for name, sizes, most in (("grid", grid, _MAX_BLOCKS), ("block", block, _MAX_BLOCKS)):
        if not 1 <= len(sizes) <= 3 or not all(
            0 < n <= m for n, m in zip(sizes, most, strict=False)
        ):
            message = (
                f"a {name} has one to three sizes, from 1 up to {most}, and not {tuple(sizes)}"
            )
            raise InvalidArgument(message, "BAD_LAUNCH")
    for what, given, highest in (
        ("threads in a block", math.prod(block), device.max_block_threads),
        ("bytes of shared memory", shared_bytes, device.max_shared_bytes),
    ):
        if not 0 <= given <= highest:
            message = f"this device takes up to {highest:,} {what}, and not {given:,}"
            raise InvalidArgument(message, "BAD_LAUNCH")
    if not 0 < timeout <= limits.MAX_LEASE_SECONDS:
        message = f"a timeout is over 0 and up to {limits.MAX_LEASE_SECONDS:,} s, not {timeout:g}"
        raise InvalidArgument(message, "BAD_LAUNCH")


def mismatch(position: int, complaint: str) -> InvalidArgument:
    return InvalidArgument(f"the kernel's argument {position} {complaint}", "OPERAND_MISMATCH")


def _check(what: str, text: object, pattern: re.Pattern[str]) -> None:
    if (
        not isinstance(text, str)
        or len(text) > limits.MAX_NAME_BYTES
        or not pattern.fullmatch(text)
    ):
        raise InvalidArgument(f"{text!r} is not {what}", "BAD_KERNEL")


def _macro_text(name: str, value: object) -> str:
    _check("a macro's name", name, _MACRO)
    text = "" if value is None else str(int(value) if isinstance(value, bool) else value)
    if not text.isprintable() or text.endswith("\\"):
        raise InvalidArgument(f"the macro {name} must fit on one line", "BAD_KERNEL")
    return text


def _program_text(what: str, text: object) -> str:
    """An editor's byte-order mark would stand in the middle of the program, after the macros."""
    if not isinstance(text, str) or re.search("[\0\ud800-\udfff]", text):
        raise InvalidArgument(f"{what} must be text, without a NUL", "BAD_KERNEL")
    return text.removeprefix("\ufeff")
