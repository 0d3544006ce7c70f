"""Models' files on the server's disk, each in a folder named by its descriptor's digest."""

import asyncio
import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import BinaryIO

from deviced.common.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from deviced.common.model import NEEDS_BYTES, OnnxModel
from deviced.v1.primitive_pb2 import ModelFile

# A stopped uploader must not keep its turn from those who wait.
_SILENT_SECONDS = 20
_ABANDONED_SECONDS = 24 * 3600  # A younger draft may be another server's.
_DRAFT = "deviced-draft-"
_OURS = re.compile(rf"[0-9a-f]{{64}}|{_DRAFT}\w+")  # The state directory may be a user's own.


class Shelved:
    """One identity's model. To know another's digests is no proof of having its bytes."""

    def __init__(self, descriptor: OnnxModel, owner: str) -> None:
        self.descriptor = descriptor
        self.name = hashlib.sha256(f"{owner}\0".encode() + descriptor.key).hexdigest()

    def path_of(self, file: ModelFile) -> str:
        """Its own file is named by a digest of the others' names, so none of those is the same."""
        return file.path or f"{self.name}.onnx"


class ModelStore:
    """It keeps the most recently used within a bound. Without a directory, it keeps none."""

    def __init__(self, directory: Path | None, capacity: int) -> None:
        self._directory = directory
        self._capacity = capacity if directory else 0
        self._drafts: dict[str, Path] = {}
        self._in_use: Counter[Path] = Counter()
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def turn(self, model: Shelved) -> asyncio.Lock:
        """One caller at a time receives a model."""
        return self._turns.setdefault(model.name, asyncio.Lock())

    def has(self, model: Shelved) -> bool:
        return model.name in self._drafts or bool(self._capacity and self._path(model).is_dir())

    @contextlib.contextmanager
    def loading(self, model: Shelved) -> Iterator[tuple[list[Path], bool]]:
        """Yields its folder and any to which that may move, and whether it has just been received.

        A damaged one is removed.
        """
        if not self.has(model):
            raise FailedPrecondition(
                f"the server does not have {model.descriptor.title}; UploadModel brings it",
                NEEDS_BYTES,
            )
        draft = self._drafts.get(model.name)
        with self._holding(folder := draft or self._path(model)):
            try:
                yield [folder, folder.with_name(model.name)], draft is not None
            except FailedPrecondition:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            with contextlib.suppress(OSError):
                os.utime(folder)

    @contextlib.asynccontextmanager
    async def receiving(self, model: Shelved, chunks: AsyncIterator[bytes]) -> AsyncIterator[None]:
        """The block can load the model. If it ends well, the files are kept, if there is room."""
        parent = await asyncio.to_thread(self._place_for, model.descriptor.nbytes)
        with contextlib.ExitStack() as at_end:
            try:
                draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=parent))
                at_end.callback(shutil.rmtree, draft, ignore_errors=True)
                at_end.enter_context(self._holding(draft))
                await _write_files(draft, model, chunks)
            except TimeoutError:
                raise InvalidArgument(
                    f"no bytes came for {_SILENT_SECONDS} s", "WRONG_BYTE_COUNT"
                ) from None
            except OSError as cause:
                raise ResourceExhausted(
                    f"cannot store the model: {cause.strerror}", "OUT_OF_DISK"
                ) from None
            self._drafts[model.name] = draft
            at_end.callback(self._drafts.pop, model.name)
            yield
            if parent is not None:
                with contextlib.suppress(OSError):  # Another server has stored it meanwhile.
                    draft.rename(self._path(model))
                await asyncio.to_thread(self._trim, parent, {self._path(model), *self._in_use})

    @contextlib.contextmanager
    def _holding(self, folder: Path) -> Iterator[None]:
        self._in_use[folder] += 1
        try:
            yield
        finally:
            self._in_use -= Counter([folder])

    def _path(self, model: Shelved) -> Path:
        assert self._directory is not None
        return self._directory / model.name

    def _place_for(self, nbytes: int) -> Path | None:
        """Returns the store's directory, if the model can be kept there."""
        if self._directory is not None and nbytes <= self._capacity:
            with contextlib.suppress(OSError):
                self._directory.mkdir(0o700, parents=True, exist_ok=True)
                if shutil.disk_usage(self._directory).free > nbytes:
                    return self._directory
        return None

    def _trim(self, directory: Path, spared: set[Path]) -> None:
        """Only a model that has loaded pushes others out."""
        with contextlib.suppress(OSError):
            ours = (each for each in directory.iterdir() if _OURS.fullmatch(each.name))
            total = 0
            for folder in sorted(ours, key=os.path.getmtime, reverse=True):
                if folder.name.startswith(_DRAFT):
                    goes = time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS
                else:
                    total += sum(x.stat().st_size for x in folder.rglob("*") if x.is_file())
                    goes = total > self._capacity
                if goes and folder not in spared:
                    shutil.rmtree(folder, ignore_errors=True)


async def _write_files(folder: Path, model: Shelved, chunks: AsyncIterator[bytes]) -> None:
    pending = memoryview(b"")
    for file in model.descriptor.proto.model.files:
        (path := folder / model.path_of(file)).parent.mkdir(parents=True, exist_ok=True)
        digest, missing = hashlib.sha256(), file.size_bytes

        def take(out: BinaryIO, part: memoryview) -> None:
            digest.update(part)  # noqa: B023
            out.write(part)

        with path.open("xb") as out:
            while missing:
                if not pending:
                    async with asyncio.timeout(_SILENT_SECONDS):
                        if (chunk := await anext(chunks, None)) is None:
                            raise InvalidArgument(
                                f"the model's bytes ended {missing:,} short", "WRONG_BYTE_COUNT"
                            )
                    pending = memoryview(chunk)
                part, pending = pending[:missing], pending[missing:]
                await asyncio.to_thread(take, out, part)
                missing -= len(part)
        if digest.hexdigest() != file.sha256:
            name = file.path or "the model"
            raise InvalidArgument(
                f"the bytes of {name} do not match its digest; was it changed meanwhile?",
                "BAD_MODEL",
            )
