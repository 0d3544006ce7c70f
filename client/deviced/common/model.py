"""An ONNX model: the descriptor of a primitive, and the bytes behind it. It needs no NumPy."""

import hashlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Self

from deviced.common import limits, onnx_files
from deviced.common.errors import FailedPrecondition, InvalidArgument, NotFound
from deviced.v1 import primitive_pb2 as pb

NEEDS_BYTES = "NEEDS_BYTES"


class OnnxModel:
    """`OnnxModel("model.onnx")`, or the model's bytes. External data is found beside the file.

    Making one reads the files for their digests. They are read again only if the server lacks them.
    """

    def __init__(self, model: str | os.PathLike[str] | bytes | bytearray | memoryview) -> None:
        self._sources: list[Path | bytes]
        if isinstance(model, bytes | bytearray | memoryview):
            self._sources = [data := bytes(model)]
            first, paths = _scanned(data)
            if paths:
                message = f"this model has its data in {paths[0]}; give its path, not its bytes"
                raise InvalidArgument(message, "BAD_MODEL")
        else:
            file = Path(model).expanduser().absolute()
            first, paths = _scanned(_mapped(file))
            self._sources = [file, *(file.parent / each for each in paths)]
        files = [first, *(_described(_mapped(file.parent / each), each) for each in paths)]
        self._adopt(pb.ModelDescriptor(files=files))

    @property
    def nbytes(self) -> int:
        return sum(each.size_bytes for each in self.proto.model.files)

    @property
    def title(self) -> str:
        """The descriptor in one line."""
        return f"model {self.proto.model.files[0].sha256[:12]} of {self.nbytes:,} bytes"

    def chunks(self) -> Iterator[bytes]:
        """Yields the files' bytes, end to end."""
        if not self._sources:
            raise FailedPrecondition(
                f"the server no longer has {self.title}; give its file", NEEDS_BYTES
            )
        for source in self._sources:
            data = source if isinstance(source, bytes) else _mapped(source)
            for start in range(0, len(data), limits.MAX_CHUNK_BYTES):
                yield data[start : start + limits.MAX_CHUNK_BYTES]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OnnxModel) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<Onnx{self.title.capitalize()}>"

    @classmethod
    def from_proto(cls, descriptor: pb.ModelDescriptor) -> Self:
        """The result has digests, and no bytes."""
        self = cls.__new__(cls)
        self._sources = []
        self._adopt(descriptor)
        return self

    def _adopt(self, descriptor: pb.ModelDescriptor) -> None:
        first, *others = [each.path for each in descriptor.files] or ["absent"]
        limits.check_count("files in a model", len(descriptor.files), limits.MAX_MODEL_FILES)
        if first or others != sorted(set(map(onnx_files.checked_path, others))):
            message = "a model's own file comes first, with no path, and then the others by path"
            raise InvalidArgument(message, "BAD_MODEL")
        if clash := {str(x) for each in others for x in PurePosixPath(each).parents} & set(others):
            raise InvalidArgument(f"{min(clash)!r} is both a file and a folder", "BAD_MODEL")
        _check_size(descriptor.files[0].size_bytes)
        self.proto = pb.PrimitiveDescriptor(model=descriptor)
        self.key = self.proto.SerializeToString(deterministic=True)


def _mapped(file: Path) -> bytes | mmap.mmap:
    try:
        with file.open("rb") as opened:
            is_empty = not os.fstat(opened.fileno()).st_size
            return (
                opened.read()
                if is_empty
                else mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
            )
    except OSError as cause:
        kind = NotFound if isinstance(cause, FileNotFoundError) else InvalidArgument
        raise kind(f"cannot read the model: {cause}", "BAD_MODEL") from None


def _scanned(model: bytes | mmap.mmap) -> tuple[pb.ModelFile, list[str]]:
    _check_size(len(model))
    if model[:24] == b"version https://git-lfs.":
        raise InvalidArgument("this is a Git LFS pointer; fetch the model itself", "BAD_MODEL")
    return _described(model, ""), onnx_files.external_files(model)


def _described(data: bytes | mmap.mmap, path: str) -> pb.ModelFile:
    return pb.ModelFile(path=path, size_bytes=len(data), sha256=hashlib.sha256(data).hexdigest())


def _check_size(nbytes: int) -> None:
    if not 0 < nbytes <= onnx_files.MAX_PROTOBUF_BYTES:
        message = f"an ONNX file is neither empty nor over 2 GiB, and this has {nbytes:,} bytes"
        raise InvalidArgument(f"{message}; a larger model has external data", "BAD_MODEL")
