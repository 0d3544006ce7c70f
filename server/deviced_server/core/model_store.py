"""Models' files on the server's disk, each in a folder named by its descriptor's digest."""

import asyncio
import contextlib
import hashlib
import os
import re
import shutil
import tempfile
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
_DRAFT = "deviced-draft-"
_OURS = re.compile(rf"[0-9a-f]{{64}}|{_DRAFT}\w+")  # The state directory may be a user's own.


class ModelStore:
    """It keeps the most recently used within a bound. Without a directory, it keeps none."""

    def __init__(self, directory: Path | None, capacity: int) -> None:
        self._directory = directory
        self._capacity = capacity if directory else 0
        self._drafts: dict[bytes, Path] = {}
        self._in_use: Counter[Path] = Counter()
        self._turns = weakref.WeakValueDictionary[bytes, asyncio.Lock]()

    def turn(self, model: OnnxModel) -> asyncio.Lock:
        """One caller at a time receives a model."""
        return self._turns.setdefault(model.key, asyncio.Lock())

    def has(self, model: OnnxModel) -> bool:
        return model.key in self._drafts or bool(self._capacity and self._path(model).is_dir())

    @contextlib.contextmanager
    def loading(self, model: OnnxModel) -> Iterator[tuple[Path, bool]]:
        """Yields the folder, and whether it has just been received. A damaged one is removed."""
        if not self.has(model):
            raise FailedPrecondition(
                f"the server does not have {model.title}; UploadModel brings it", NEEDS_BYTES
            )
        draft = self._drafts.get(model.key)
        with self._holding(folder := draft or self._path(model)):
            try:
                yield folder, draft is not None
            except FailedPrecondition:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            with contextlib.suppress(OSError):
                os.utime(folder)

    @contextlib.asynccontextmanager
    async def receiving(
        self, model: OnnxModel, chunks: AsyncIterator[bytes]
    ) -> AsyncIterator[None]:
        """The block can load the model. If it ends well, the files are kept, if there is room."""
        parent = await asyncio.to_thread(self._make_room, model.nbytes, set(self._in_use))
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
            self._drafts[model.key] = draft
            at_end.callback(self._drafts.pop, model.key)
            yield
            if parent is not None:
                with contextlib.suppress(OSError):  # Another server has stored it meanwhile.
                    draft.rename(self._path(model))

    @contextlib.contextmanager
    def _holding(self, folder: Path) -> Iterator[None]:
        self._in_use[folder] += 1
        try:
            yield
        finally:
            self._in_use -= Counter([folder])

    def _path(self, model: OnnxModel) -> Path:
        assert self._directory is not None
        return self._directory / hashlib.sha256(model.key).hexdigest()

    def _make_room(self, nbytes: int, spared: set[Path]) -> Path | None:
        """Returns the store's directory if the model can be kept there. Stale drafts go too."""
        if self._directory is None or nbytes > self._capacity:
            return None
        try:
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            ours = (each for each in self._directory.iterdir() if _OURS.fullmatch(each.name))
            folders = sorted(ours, key=os.path.getmtime)
            sizes = {
                x: sum(file.stat().st_size for file in x.rglob("*") if file.is_file())
                for x in folders
            }
            for folder in folders:
                if sum(sizes.values()) + nbytes > self._capacity and folder not in spared:
                    shutil.rmtree(folder, ignore_errors=True)
                    del sizes[folder]
            return self._directory if shutil.disk_usage(self._directory).free > nbytes else None
        except OSError:
            return None


def path_in(folder: Path, file: ModelFile, model: OnnxModel) -> Path:
    """The model's own file is named by its digest, which none of its others can have for a name."""
    return folder / (file.path or f"{hashlib.sha256(model.key).hexdigest()}.onnx")


async def _write_files(folder: Path, model: OnnxModel, chunks: AsyncIterator[bytes]) -> None:
    pending = memoryview(b"")
    for file in model.proto.model.files:
        (path := path_in(folder, file, model)).parent.mkdir(parents=True, exist_ok=True)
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
