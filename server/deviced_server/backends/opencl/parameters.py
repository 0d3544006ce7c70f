"""Finds out what a user's kernel takes."""

import re
from collections.abc import Callable

import pyopencl as cl

from deviced.common.errors import InvalidArgument
from deviced.common.spec import Spec
from deviced.v1 import primitive_pb2 as pb

# Builds the kernel's source again, with more text after it.
BuildWith = Callable[[str], cl.Program]

_TYPES = {
    **dict(zip(["char", "short", "int", "long"], ["i1", "i2", "i4", "i8"], strict=True)),
    **dict(zip(["uchar", "ushort", "uint", "ulong"], ["u1", "u2", "u4", "u8"], strict=True)),
    "half": "f2",
    "float": "f4",
    "double": "f8",
}
_BUILT_IN = re.compile(rf"({'|'.join(_TYPES)})(\d*)")
_LANES = ("", "2", "3", "4", "8", "16")


def parameters_of(function: cl.Kernel, build_with: BuildWith) -> list[pb.KernelParameter]:
    positions = range(function.num_args)
    names = [function.get_arg_info(x, cl.kernel_arg_info.TYPE_NAME).rstrip("* ") for x in positions]
    if opaque := [x for x in names if re.fullmatch(r"image\dd\w*_t|sampler_t", x)]:
        raise InvalidArgument(
            f"a kernel takes arrays and values, and not {opaque[0]}", "BAD_KERNEL"
        )
    types = {name: _resolved(name, build_with) for name in set(names)}
    return [_parameter(_kind(function, x), *types[names[x]]) for x in positions]


def _kind(function: cl.Kernel, position: int) -> pb.ParameterKind.ValueType:
    info, spaces = cl.kernel_arg_info, cl.kernel_arg_address_qualifier
    space = function.get_arg_info(position, info.ADDRESS_QUALIFIER)
    if space in (spaces.LOCAL, spaces.PRIVATE):
        return pb.PARAMETER_KIND_SHARED if space == spaces.LOCAL else pb.PARAMETER_KIND_VALUE
    qualifiers = function.get_arg_info(position, info.TYPE_QUALIFIER)
    is_read = qualifiers & cl.kernel_arg_type_qualifier.CONST or space == spaces.CONSTANT
    return pb.PARAMETER_KIND_READ if is_read else pb.PARAMETER_KIND_WRITE


def _parameter(kind: pb.ParameterKind.ValueType, name: str, nbytes: int) -> pb.KernelParameter:
    is_value = kind == pb.PARAMETER_KIND_VALUE
    parameter = pb.KernelParameter(kind=kind, size_bytes=nbytes * is_value)
    # A float4* takes an array of float32.
    if (match := _BUILT_IN.fullmatch(name)) and not (is_value and match[2]):
        parameter.dtype = Spec((), _TYPES[match[1]]).to_proto().dtype
    return parameter


def _resolved(name: str, build_with: BuildWith) -> tuple[str, int]:
    """Returns the built-in type behind a name, if there is one, and its size, or else 0.

    OpenCL tells only a typedef's name. So the compiler is made to work the rest out, as the group
    size that an empty kernel requires.
    """
    if match := _BUILT_IN.fullmatch(name):
        lanes = int(match[2] or 1)
        return name, Spec(4 if lanes == 3 else lanes, _TYPES[match[1]]).nbytes
    known = [x + lanes for x in _TYPES for lanes in _LANES if x != "half"]
    which = "".join(
        f" + {n} * __builtin_types_compatible_p({name}, {x})" for n, x in enumerate(known, 1)
    )
    sizes = f"reqd_work_group_size(sizeof({name}), 1{which}, 1)"
    try:
        program = build_with(f"__kernel __attribute__(({sizes})) void __deviced_probe() {{}}")
    except InvalidArgument:  # Such as for a struct that is only declared.
        return name, 0
    nbytes, number, _ = cl.Kernel(program, "__deviced_probe").get_work_group_info(
        cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, program.devices[0]
    )
    return [name, *known][number - 1], nbytes
