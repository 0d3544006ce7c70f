"""Compiles LLVM IR for this CPU, and loads the machine code."""

import ctypes
import functools
from collections.abc import Callable, Iterable

import llvmlite
import llvmlite.binding as llvm

# ctypes lets other threads run during the call.
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def fingerprint() -> str:
    """Names all that machine code depends on."""
    return " ".join([llvmlite.__version__, str(llvm.llvm_version_info), *_host()])


def compile_module(text: str) -> bytes:
    """The IR is in vectors and hoisted already, so it goes straight to code generation."""
    machine = _machine()
    # A module's types and constants would stay in the global context for good.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = machine.triple
        module.verify()
        return bytes(machine.emit_object(module))


class Library:
    """Machine code, which is unmapped with the last reference to this."""

    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        # An engine of its own, since one that was shared would keep a little of each library.
        self._engine = llvm.create_lljit_compiler(_machine(), use_jit_link=True)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in (names := list(names)):
            builder.export_symbol(name)
        self._tracker = builder.link(self._engine, "kernels")
        self.kernels: list[Callable[[object], None]] = [_KERNEL(self._tracker[x]) for x in names]

    def __del__(self) -> None:
        self._tracker = None  # Before its engine.


@functools.cache
def _host() -> tuple[str, str, str]:
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


@functools.cache
def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.set_option("deviced", "-disable-lsr")  # It takes a seventh of the time, and gains nothing.
    triple, cpu, features = _host()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")
