"""The one cache of built primitives: least recently used, bounded by entries and by bytes."""

import asyncio
import contextlib
import hashlib
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from deviced.common import limits
from deviced.common.errors import Error, InvalidArgument, ResourceExhausted
from deviced.v1 import primitive_pb2 as pb
from deviced_server.core.single_flight import SingleFlight
from deviced_server.executor.link import Pin

Place = tuple[int, str]  # An executor's id, and an identity's key.
Key = tuple[Place, bytes]  # With a descriptor's canonical bytes.

_LARGER_KINDS: dict[str | None, tuple[str, int]] = {
    "graph": ("in a graph", limits.MAX_GRAPH_BYTES),
    "kernel": ("of source", limits.MAX_SOURCE_BYTES),
    "model": ("in a model's descriptor", limits.MAX_GRAPH_BYTES),
}

_serials = itertools.count(1)


@dataclass(eq=False)
class Primitive:
    """It works for as long as anything refers to it: the cache, a lease or a container."""

    info: pb.Primitive
    pin: Pin
    from_disk: bool = False
    serial: int = field(default_factory=_serials.__next__)
    hits: int = 0

    @property
    def size_bytes(self) -> int:
        return self.info.size_bytes

    @property
    def is_model(self) -> bool:
        return self.info.primitive_descriptor.HasField("model")

    def describe(self) -> pb.Primitive:
        self.info.hits = self.hits
        return self.info


class Builder(Protocol):
    id: Place

    async def build(self, descriptor: pb.PrimitiveDescriptor) -> Primitive: ...


class PrimitiveCache:
    """A build is no entry until it has succeeded: it evicts nothing, and cannot be evicted."""

    def __init__(self, capacity: int, byte_capacity: int) -> None:
        self._entries: OrderedDict[Key, Primitive] = OrderedDict()
        self._builds: SingleFlight[Key, Primitive] = SingleFlight()
        # A model that is held is found again after its eviction, and never loaded twice.
        self._models = weakref.WeakValueDictionary[Key, Primitive]()
        self._hits = 0  # Apart from the rest, as a protobuf field is slow to count in.
        self._stats = pb.PrimitiveCacheStats(capacity=capacity, byte_capacity=byte_capacity)

    def of_identity(self, key: str) -> list[Primitive]:
        return [each for ((_, owner), _), each in self._entries.items() if owner == key]

    async def get_or_create(
        self, builder: Builder, descriptor: pb.PrimitiveDescriptor
    ) -> tuple[Primitive, pb.CacheStatus.ValueType]:
        key = _key(builder, descriptor)
        if primitive := self._found(key):
            return primitive, pb.CACHE_STATUS_HIT
        merges = self._stats.capacity or descriptor.HasField("model")
        if key in self._builds and merges:
            return self._hit(key, await self._builds.join(key)), pb.CACHE_STATUS_HIT

        async def build() -> Primitive:
            try:
                primitive = await builder.build(descriptor)
            except ResourceExhausted as shortage:
                if not self._make_room(builder.id, descriptor, shortage):
                    raise
                await asyncio.sleep(0)  # Lets their pins go first.
                primitive = await builder.build(descriptor)
            if primitive.is_model:
                self._models[key] = primitive
            primitive.info.digest = hashlib.sha256(key[1]).hexdigest()
            self._stats.disk_hits += primitive.from_disk
            self._stats.builds += not primitive.from_disk
            self._store(key, primitive)
            return primitive

        self._stats.misses += 1
        built = await (self._builds.run(key, build) if merges else build())
        return built, pb.CACHE_STATUS_DISK if built.from_disk else pb.CACHE_STATUS_MISS

    def find(self, builder: Builder, descriptor: pb.PrimitiveDescriptor) -> Primitive | None:
        """Returns a cached primitive, as a hit, without waiting."""
        return self._found(_key(builder, descriptor))

    async def get(self, builder: Builder, descriptor: pb.PrimitiveDescriptor) -> Primitive | None:
        """Like `find`, but first waits for a build that is under way."""
        if (key := _key(builder, descriptor)) in self._builds:
            with contextlib.suppress(Error):
                await self._builds.join(key)
        return self.find(builder, descriptor)

    def has(self, builder: Builder, descriptor: pb.PrimitiveDescriptor) -> bool:
        return _key(builder, descriptor) in self._entries

    def stats(self) -> pb.PrimitiveCacheStats:
        stats = pb.PrimitiveCacheStats(size=len(self._entries), hits=self._hits)
        stats.MergeFrom(self._stats)
        return stats

    def set_capacity(self, **bounds: int) -> None:
        """Takes `capacity`, `byte_capacity` or both."""
        for name, bound in bounds.items():
            if bound < 0:
                raise InvalidArgument(f"{name} must not be negative: {bound}", "BAD_CAPACITY")
        for name, bound in bounds.items():
            setattr(self._stats, name, bound)
        self._evict_to(self._stats.capacity)

    def clear(self) -> None:
        self._evict_to(0)

    def evict_models(self, executor_id: int, owner: str | None) -> bool:
        """Those of one identity, or of all. It says whether there were any."""
        return self._evict(
            lambda key: (
                key in self._models and key[0][0] == executor_id and owner in (None, key[0][1])
            )
        )

    def drop_executor(self, executor_id: int) -> None:
        self._drop(lambda key: key[0][0] == executor_id)

    def drop_identity(self, owner: str) -> None:
        self._drop(lambda key: key[0][1] == owner)

    def _found(self, key: Key) -> Primitive | None:
        if key in self._entries:
            return self._hit(key, self._entries[key])
        if self._models and (held := self._models.get(key)):
            self._store(key, held)
            return self._hit(key, held)
        return None

    def _make_room(self, place: Place, wanted: pb.PrimitiveDescriptor, shortage: Error) -> bool:
        """Evicts what stands in a build's way, and says whether there was any."""
        (executor_id, owner), quota = place, shortage.metadata.get("quota")
        if quota == "primitive_bytes":
            return self._evict(lambda key: key[0][1] == owner and key not in self._models)
        is_for_models = wanted.HasField("model") and quota in (None, "memory_bytes", "model_files")
        return is_for_models and self.evict_models(executor_id, owner if quota else None)

    def _evict(self, is_meant: Callable[[Key], bool]) -> bool:
        self._stats.evictions += (count := self._drop(is_meant))
        return count > 0

    def _drop(self, is_meant: Callable[[Key], bool]) -> int:
        keys = list(filter(is_meant, self._entries))
        for key in keys:
            self._stats.bytes -= self._entries.pop(key).size_bytes
        return len(keys)

    def _hit(self, key: Key, primitive: Primitive) -> Primitive:
        if key in self._entries:
            self._entries.move_to_end(key)
        self._hits += 1
        primitive.hits += 1
        return primitive

    def _store(self, key: Key, primitive: Primitive) -> None:
        stats = self._stats
        # One that can never fit would push out all the others first. And a key can be present,
        # because builds that began while the cache was off were not merged.
        if (
            stats.capacity
            and primitive.size_bytes <= stats.byte_capacity
            and key not in self._entries
        ):
            self._entries[key] = primitive
            stats.bytes += primitive.size_bytes
            self._evict_to(stats.capacity)

    def _evict_to(self, size: int) -> None:
        while len(self._entries) > size or self._stats.bytes > self._stats.byte_capacity:
            self._stats.bytes -= self._entries.popitem(last=False)[1].size_bytes
            self._stats.evictions += 1


def _key(builder: Builder, descriptor: pb.PrimitiveDescriptor) -> Key:
    descriptor.DiscardUnknownFields()
    # Bytes, because Python's equality would merge 1 with 1.0, and 0.0 with -0.0.
    canonical = descriptor.SerializeToString(deterministic=True)
    if len(canonical) > limits.MAX_DESCRIPTOR_BYTES:
        what, limit = _LARGER_KINDS.get(
            descriptor.WhichOneof("kind"), ("in a descriptor", limits.MAX_DESCRIPTOR_BYTES)
        )
        limits.check_count(f"bytes {what}", len(canonical), limit)
    return builder.id, canonical
