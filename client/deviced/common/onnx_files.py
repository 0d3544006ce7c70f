"""Finds the files to which an ONNX model refers. It needs neither NumPy nor the onnx package."""

import functools
import mmap
import posixpath
from collections.abc import Iterator

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from deviced.common.errors import InvalidArgument

MAX_PROTOBUF_BYTES = (1 << 31) - 1

# Of onnx.proto, only the ways to a tensor's external data, and a node's op. None stands for bytes.
_SCHEMA: dict[str, dict[int, str | None]] = {
    "Model": {7: "Graph", 20: "Training", 25: "Function"},
    "Training": {1: "Graph", 2: "Graph"},
    "Function": {7: "Node", 11: "Attribute"},
    "Graph": {1: "Node", 5: "Tensor", 15: "SparseTensor"},
    "Node": {4: None, 5: "Attribute"},
    "Attribute": {
        5: "Tensor",
        6: "Graph",
        10: "Tensor",
        11: "Graph",
        22: "SparseTensor",
        23: "SparseTensor",
    },
    "SparseTensor": {1: "Tensor", 2: "Tensor"},
    "Tensor": {13: "Entry"},
    "Entry": {1: None, 2: None},
}
_LOCATION = b"location"
_PRECOMPILED = b"EPContext"  # The op that loads a provider's own binary from a path.


def may_have_files(model: bytes | mmap.mmap) -> bool:
    """This is several times quicker than `external_files`, which copies the model."""
    return model.find(_LOCATION, 0) >= 0


def external_files(model: bytes | mmap.mmap) -> list[str]:
    """Returns their paths, relative to the model's folder, and refuses any that leave it."""
    try:
        locations = set(_locations(_model_class().FromString(model[:])))
    except DecodeError:
        raise InvalidArgument("this is not an ONNX model, or it is damaged", "BAD_MODEL") from None
    return sorted({checked_path(each.decode(errors="replace")) for each in locations})


def checked_path(path: str) -> str:
    """Returns the path in one spelling."""
    parts = path.split("/")
    is_plain = path.isprintable() and not {"\\", "*", "\ufffd"} & set(path) and ".." not in parts
    if not is_plain or not parts[0] or parts[-1] in ("", ".") or len(path.encode()) > 255:
        raise InvalidArgument(
            f"the model refers to {path!r}, which is no file within its own folder", "BAD_MODEL"
        )
    return posixpath.normpath(path)


def _locations(message: Message) -> Iterator[bytes]:
    """Every field counts as repeated, so that one given twice hides nothing."""
    values = {field.number: list(items) for field, items in message.ListFields()}
    kind = message.DESCRIPTOR.name
    if kind == "Entry" and _LOCATION in values.get(1, ()):
        yield from values.get(2, [b""])
    if kind == "Node" and _PRECOMPILED in values.get(4, ()):
        raise InvalidArgument(
            "a model with an EPContext node reads files; use the original", "BAD_MODEL"
        )
    for number, items in values.items():
        for each in items if _SCHEMA[kind][number] else ():
            yield from _locations(each)


@functools.cache
def _model_class() -> type[Message]:
    file = descriptor_pb2.FileDescriptorProto(name="onnx_outline.proto", syntax="proto3")
    field = descriptor_pb2.FieldDescriptorProto
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, kind in fields.items():
            message.field.add(
                name=f"field{number}",
                number=number,
                label=field.LABEL_REPEATED,
                type=field.TYPE_MESSAGE if kind else field.TYPE_BYTES,
                type_name=kind,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
