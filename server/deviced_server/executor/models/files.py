"""A model's files, kept for as long as the model may have to be loaded again."""

import contextlib
import hashlib
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from deviced.common.errors import Error, FailedPrecondition
from deviced.common.model import NEEDS_BYTES
from deviced.common.shared_memory import Bytes, Mapping
from deviced.v1.primitive_pb2 import ModelDescriptor, ModelFile

T = TypeVar("T")

_numbers = itertools.count()


class ModelFiles:
    """`places` say where its own file is, or will be. The server may remove them at any time.

    A mapping keeps a removed file's contents, and takes neither memory nor a descriptor.
    """

    def __init__(self, descriptor: ModelDescriptor, places: Sequence[Path], is_new: bool) -> None:
        self.number = next(_numbers)
        self.nbytes = sum(each.size_bytes for each in descriptor.files)
        self.loading = threading.Lock()
        # The server has checked a new model's digests, and a stored one's references.
        self.brought = [each.path for each in descriptor.files[1:]] if is_new else None
        self._places = places
        self._contents: dict[str, Bytes] = {}
        for each in descriptor.files:
            path = each.path or places[0].name
            if not is_new:
                _check_stored(places[0].parent / path, each)
            self._contents[path] = _mapped(places[0].parent / path)

    def __len__(self) -> int:
        return len(self._contents)

    def loaded_by(self, load: Callable[[Path], T]) -> T:
        """`load` gets its own file, with the others beside it."""
        for place in filter(self._is_at, self._places):
            try:
                return load(place)
            except Error:
                if self._is_at(place):
                    raise
        with tempfile.TemporaryDirectory(prefix="deviced-model-") as folder:
            for path, content in self._contents.items():
                Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, path).write_bytes(content.data)
            return load(Path(folder, self._places[0].name))

    def _is_at(self, place: Path) -> bool:
        return all(os.path.exists(place.parent / each) for each in self._contents)


def _mapped(file: Path) -> Bytes:
    if not file.stat().st_size:
        return np.empty(0, np.uint8)
    with file.open("rb") as opened:
        return Mapping(opened.fileno(), writable=False).as_bytes()


def _check_stored(file: Path, expected: ModelFile) -> None:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        if hashlib.file_digest(opened, "sha256").hexdigest() == expected.sha256:
            return
    raise FailedPrecondition("the server's copy of the model was damaged", NEEDS_BYTES)
