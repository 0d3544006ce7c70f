"""One identity's named resources on one executor, which outlive its leases."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from deviced.common import limits
from deviced.common.errors import AlreadyExists, Error, InvalidArgument, NotFound, ResourceExhausted
from deviced.v1 import array_pb2, error_pb2
from deviced_server.core.primitive_cache import Primitive
from deviced_server.core.single_flight import SingleFlight
from deviced_server.executor.link import Pin

_CONTAINER_NAME = re.compile(r"[A-Za-z0-9_.][A-Za-z0-9_./-]*")


@dataclass(frozen=True)
class PinnedArray:
    """A complete array, which lives for as long as this object does."""

    pin: Pin
    spec: array_pb2.ArraySpec
    size_bytes: int


Resource = PinnedArray | Primitive
_Key = tuple[str, str]  # A container's name, and a resource's.


class Containers:
    def __init__(self, default_name: str) -> None:
        self.by_name: dict[str, dict[str, Resource]] = {}
        self.shared_with: dict[str, list[str]] = {}
        self.default_name = default_name
        self._entries = 0  # Containers count too, as they outlive their last resource.
        self._creations: SingleFlight[_Key, None] = SingleFlight()
        self._awaited: dict[_Key, asyncio.Event] = {}
        self._loss: error_pb2.Error | None = None

    def put(self, container: str, resources: Mapping[str, Resource], *, replace: bool) -> None:
        """Stores all of the resources, or none."""
        container = self._checked(container, *resources)
        taken = resources.keys() & self.by_name.get(container, {}).keys()
        if taken and not replace:
            message = f"container {container!r} already has {min(taken)!r}; update replaces"
            raise AlreadyExists(message, "RESOURCE_EXISTS")
        entries = self._entries + len(resources) - len(taken) + (container not in self.by_name)
        if entries > limits.MAX_RESOURCES:
            raise ResourceExhausted(
                f"an identity has at most {limits.MAX_RESOURCES:,} containers and resources here",
                "OVER_LIMIT",
            )
        self._entries = entries
        self.by_name.setdefault(container, {}).update(resources)
        for name in resources:
            if (container, name) in self._awaited:
                self._awaited[container, name].set()

    def get(self, container: str, name: str) -> Resource:
        container = self._checked(container, name)
        if (resource := self._find((container, name))) is None:
            raise NotFound(f"container {container!r} has no {name!r}", "UNKNOWN_RESOURCE")
        return resource

    async def get_or_create(
        self, container: str, name: str, ask_to_create: Callable[[], Awaitable[None]]
    ) -> Resource:
        """Asks one caller at a time to `put` it. If that caller is cancelled, the next is asked."""
        key = (self._checked(container, name), name)
        turn_is_over = asyncio.Event()

        async def await_creator() -> None:
            if self._find(key) is None and self._loss is None and not turn_is_over.is_set():
                self._awaited[key] = turn_is_over
                # A caller that cannot be asked has gone, which is no failure of the waiters.
                with contextlib.suppress(Exception):
                    await ask_to_create()
                await turn_is_over.wait()
                del self._awaited[key]

        try:
            while (resource := self._find(key)) is None:
                turn_is_over.clear()
                await self._creations.run(key, await_creator)
                self._check_alive()
            return resource
        finally:
            turn_is_over.set()

    def delete(self, container: str, name: str) -> None:
        self.get(container, name)
        del self.by_name[self._checked(container)][name]
        self._entries -= 1

    def share(self, container: str, identities: Collection[str]) -> None:
        limits.check_name("the identities' names together", " ".join(identities))
        self.put(container, {}, replace=False)
        self.shared_with[self._checked(container)] = sorted(set(identities))

    def is_shared(self, container: str, reader: str) -> bool:
        return not {reader, "*"}.isdisjoint(
            self.shared_with.get(container or self.default_name, ())
        )

    def resources(self, container: str) -> Mapping[str, Resource]:
        return self.by_name.get(self._checked(container), {})

    def arrays(self, container: str, names: Iterable[str]) -> dict[str, PinnedArray]:
        """Returns the named arrays, or with no names, all of them."""
        named = {name: self.get(container, name) for name in names}
        for name, resource in named.items():
            if isinstance(resource, Primitive):
                raise InvalidArgument(f"{name!r} is a primitive, and no array", "NOT_AN_ARRAY")
        found = named or self.resources(container)
        return {name: each for name, each in found.items() if isinstance(each, PinnedArray)}

    def clear(self, containers: Iterable[str]) -> None:
        """Takes names literally. With none, it drops the default container."""
        for container in self.by_name.keys() & (set(containers) or {self.default_name}):
            self.shared_with.pop(container, None)
            self._entries -= 1 + len(self.by_name.pop(container))

    def lose(self, loss: error_pb2.Error) -> None:
        self._loss = loss
        self.by_name.clear()
        for turn_is_over in self._awaited.values():
            turn_is_over.set()

    def _find(self, key: _Key) -> Resource | None:
        return self.by_name.get(key[0], {}).get(key[1])

    def _check_alive(self) -> None:
        if self._loss is not None:
            raise Error.from_proto(self._loss)

    def _checked(self, container: str, *names: str) -> str:
        """Checks the names, and returns the one that `container` stands for."""
        self._check_alive()
        check_names(container, *names)
        return container or self.default_name


def check_names(container: str, *names: str) -> None:
    limits.check_name("a container's name", container)
    if container and not _CONTAINER_NAME.fullmatch(container):
        raise InvalidArgument(
            f"{container!r} is not a container name: use letters, digits and '_./-', "
            "and start with neither '/' nor '-'",
            "BAD_NAME",
        )
    for name in names:
        limits.check_name("a resource's name", name)
        if not name or name.startswith("_"):
            message = f"{name!r} is not a resource name: it is empty or starts with '_'"
            raise InvalidArgument(message, "BAD_NAME")
