"""Compiles CUDA C++, with no card or driver. CuPy's own compiler would flush subnormals to zero."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from deviced.common.kernel import Kernel
from deviced.common.spec import Spec
from deviced.v1 import primitive_pb2 as pb
from deviced_server.backends.accelerator.platform import CompiledKernel, compile_failure

_VALUE, _READ, _WRITE = pb.PARAMETER_KIND_VALUE, pb.PARAMETER_KIND_READ, pb.PARAMETER_KIND_WRITE
_NUMBERS = {
    "bool": "?",
    "char": "i1",
    "signed char": "i1",
    "unsigned char": "u1",
    "short": "i2",
    "unsigned short": "u2",
    "int": "i4",
    "unsigned": "u4",
    "long": "i8",
    "unsigned long": "u8",
    "long long": "i8",
    "unsigned long long": "u8",
    "float": "f4",
    "double": "f8",
}
# NVRTC tells nothing of a kernel's parameters. So the compiler is made to work out a number for
# each, size * 1000 + dtype * 10 + kind, and to spell those out in the mangled name of a variable.
# It follows the user's macros, so each `$` stands for a prefix that none of those may have.
_RESERVED = "__deviced_"
_DESCRIBING = "\n".join(
    [
        '#line 1 "deviced"',
        "template <class $T> constexpr int $dtype = 0;",
        *(
            f"template <> constexpr int $dtype<{name}> = {Spec((), x).to_proto().dtype};"
            for name, x in _NUMBERS.items()
        ),
        "template <class $T> constexpr int $code =",
        f"  sizeof($T) * 1000 + $dtype<$T> * 10 + {_VALUE};",
        f"template <class $T> constexpr int $code<$T*> = $dtype<$T> * 10 + {_WRITE};",
        f"template <class $T> constexpr int $code<const $T*> = $dtype<$T> * 10 + {_READ};",
        "template <int...> struct $codes {};",
        "template <class... $T> __device__ $codes<$code<$T>...> $describe(void (*)($T...));",
        "template <class $T> __device__ int $signature;",
    ]
).replace("$", _RESERVED)
_WITH_HEADERS = ("cudart", "cccl", "nvcc")  # As for cuda_fp16.h, cub/ and mma.h.


class _Built(NamedTuple):
    cubin: bytes
    ptx: str
    symbols: list[str]


def version() -> str:
    return "NVRTC {}.{}".format(*nvrtc.nvrtcVersion()[1:])


def architectures() -> list[str]:
    return [f"sm_{each}" for each in nvrtc.nvrtcGetSupportedArchs()[1]]


def compile_generated(source: str, architecture: str) -> _Built:
    return _compile("generated code", source, [f"-arch={architecture}", "--fmad=false", "-w"])


def compile_kernel(kernel: Kernel, architecture: str) -> CompiledKernel:
    folders = filter(None, map(find_nvidia_header_directory, _WITH_HEADERS))
    options = [f"-arch={architecture}", *(f"-I{each}" for each in folders)]
    described = f"{_RESERVED}signature<decltype({_RESERVED}describe(&{kernel.name}))>"
    names = [f"&{kernel.name}", f"&{described}"]
    source = kernel.preprocessed("kernel.cu") + _DESCRIBING
    built = _compile(kernel.name, source, options, kernel.headers, names)
    symbol, signature = built.symbols
    parameters = [
        pb.KernelParameter(size_bytes=code // 1000, dtype=code % 1000 // 10, kind=code % 10)  # type: ignore[arg-type]
        for code in map(int, re.findall(r"Li(\d+)E", signature))
    ]
    return CompiledKernel(built.cubin, symbol, parameters)


def _compile(
    title: str,
    source: str,
    options: list[str],
    headers: Mapping[str, str] | None = None,
    names: Sequence[str] = (),
) -> _Built:
    paths, texts = (
        [x.encode() for x in each] for each in (headers or {}, (headers or {}).values())
    )
    program = _call(
        nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", len(paths), texts, paths
    )

    def fetch(what: str) -> bytes:
        into = bytearray(_call(getattr(nvrtc, f"nvrtcGet{what}Size"), program))
        _call(getattr(nvrtc, f"nvrtcGet{what}"), program, into)
        return bytes(into)

    with contextlib.ExitStack() as at_end:
        at_end.callback(nvrtc.nvrtcDestroyProgram, program)
        for name in names:
            _call(nvrtc.nvrtcAddNameExpression, program, name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise compile_failure(
                title, fetch("ProgramLog").rstrip(b"\0").decode(errors="replace") or status.name
            )
        symbols = [_call(nvrtc.nvrtcGetLoweredName, program, x.encode()).decode() for x in names]
        return _Built(fetch("CUBIN"), fetch("PTX").decode(), symbols)


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function.__name__}: {status.name}")
    return results[0] if results else None
