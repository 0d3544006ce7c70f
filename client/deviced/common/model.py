"""An ONNX model: the descriptor of a primitive, and the bytes behind it. It needs no NumPy."""

import hashlib
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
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
        if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
            message = "OnnxModel takes a path or bytes, such as those of model.SerializeToString()"
            raise InvalidArgument(message, "BAD_TYPE")
        source = (
            Path(model).expanduser().absolute()
            if isinstance(model, str | os.PathLike)
            else bytes(memoryview(model))
        )
        _check_kind(data := _contents(source))
        self._sources = [source]
        with ThreadPoolExecutor() as hashers:
            own = hashers.submit(_described, data, "")
            paths = onnx_files.external_files(data) if onnx_files.may_have_files(data) else []
            if isinstance(source, Path):
                self._sources += [source.parent / each for each in paths]
            elif paths:
                message = f"this model has its data in {paths[0]}; give its path, not its bytes"
                raise InvalidArgument(message, "BAD_MODEL")
            others = hashers.map(
                lambda x, path: _described(_contents(x), path), self._sources[1:], paths
            )
            files = [own.result(), *others]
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
        for data in map(_contents, self._sources):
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


def _contents(source: Path | bytes) -> bytes | mmap.mmap:
    if isinstance(source, bytes):
        return source
    try:
        with source.open("rb") as opened:
            if not os.fstat(opened.fileno()).st_size:
                return b""
            return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as cause:
        kind = NotFound if isinstance(cause, FileNotFoundError) else InvalidArgument
        raise kind(f"cannot read the model: {cause}", "BAD_MODEL") from None


def _check_kind(model: bytes | mmap.mmap) -> None:
    _check_size(len(model))
    if model[:24] == b"version https://git-lfs.":
        raise InvalidArgument("this is a Git LFS pointer; fetch the model itself", "BAD_MODEL")


def _described(data: bytes | mmap.mmap, path: str) -> pb.ModelFile:
    return pb.ModelFile(path=path, size_bytes=len(data), sha256=hashlib.sha256(data).hexdigest())


def _check_size(nbytes: int) -> None:
    if not 0 < nbytes <= onnx_files.MAX_PROTOBUF_BYTES:
        message = f"an ONNX file is neither empty nor over 2 GiB, and this has {nbytes:,} bytes"
        raise InvalidArgument(f"{message}; a larger model has external data", "BAD_MODEL")
