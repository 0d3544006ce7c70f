"""Loads a model from its bytes, once however many callers race."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from deviced.common import background
from deviced.common.errors import FailedPrecondition, ResourceExhausted
from deviced.common.model import NEEDS_BYTES, OnnxModel
from deviced.v1 import primitive_pb2 as pb
from deviced_server.core.compartment import Compartment
from deviced_server.core.model_store import Shelved
from deviced_server.core.primitive_cache import Primitive, PrimitiveCache

Loaded = tuple[Primitive, pb.CacheStatus.ValueType]


class Preload(NamedTuple):
    """A model that the config file names."""

    path: Path
    name: str
    container: str
    device: str
    shared_with: list[str]


async def load(
    cache: PrimitiveCache, place: Compartment, model: OnnxModel, chunks: AsyncIterator[bytes]
) -> Loaded:
    """Reads the chunks only if no earlier caller has brought them."""
    executor, shelved = place.executor, Shelved(model, place.identity.key)
    if model.nbytes > executor.device.memory_limit:
        message = f"{model.title} is larger than the memory of {executor.device.name}"
        raise ResourceExhausted(message, "OUT_OF_MEMORY")
    async with executor.models.turn(shelved):
        try:
            return await cache.get_or_create(place, model.proto)
        except FailedPrecondition as error:
            if error.reason != NEEDS_BYTES:
                raise
        async with contextlib.AsyncExitStack() as until_loaded:
            until_loaded.enter_context(place.expecting(model))
            await until_loaded.enter_async_context(executor.models.receiving(shelved, chunks))
            # If the caller leaves now, the load goes on for the others, and needs the files.
            loading = background.start(_then_close(until_loaded.pop_all(), cache, place, model))
            return await asyncio.shield(loading)


async def preload(cache: PrimitiveCache, place: Compartment, wanted: Preload) -> None:
    model = await asyncio.to_thread(OnnxModel, wanted.path)

    async def read() -> AsyncIterator[bytes]:
        chunks = model.chunks()
        while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
            yield chunk

    primitive, _ = await load(cache, place, model, read())
    place.containers.put(wanted.container, {wanted.name: primitive}, replace=True)
    if wanted.shared_with:
        place.containers.share(wanted.container, wanted.shared_with)


async def _then_close(
    files: contextlib.AsyncExitStack, cache: PrimitiveCache, place: Compartment, model: OnnxModel
) -> Loaded:
    async with files:
        return await cache.get_or_create(place, model.proto)
