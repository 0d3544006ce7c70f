"""Lets one method be blocking or awaitable, with the right type either way."""

import abc
import functools
import inspect
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, overload

from typing_extensions import TypeVar

from deviced.session import deadline
from deviced.session.connection import Connection
from deviced.session.session import Session
from deviced.session.transport import Transport

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Blocking:
    """Marks the objects that come from `deviced.connect`."""


class Async:
    """Marks the objects that come from `deviced.aio.connect`."""


Mode = TypeVar("Mode", default=Blocking)


class Remote(Generic[Mode]):
    """Something whose methods may wait for the server."""

    _session: Session

    @property
    def _transport(self) -> type[Transport]:
        return type(self._session.transport)


class Healing(Remote[Mode]):
    """Something that outlasts a lease."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stubs = connection.stubs

    @property
    def _session(self) -> Session:  # type: ignore[override]
        return self._connection.session


if TYPE_CHECKING:

    class _Waiting(Generic[P, R]):
        @overload
        def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R: ...
        @overload
        def __call__(self, *arguments: Any, timeout: float | None, **keywords: Any) -> R: ...
        def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

    class waits(Generic[P, R]):
        def __init__(
            self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]
        ) -> None: ...
        @overload
        def __get__(self, on: Remote[Blocking], owner: type) -> _Waiting[P, R]: ...
        @overload
        def __get__(
            self, on: Remote[Async], owner: type
        ) -> _Waiting[P, Coroutine[Any, Any, R]]: ...
        def __get__(self, on: Any, owner: type) -> Any: ...

else:

    def waits(method):
        """Makes a coroutine method run to its end when called, unless its client is asyncio's.

        It also gives it the keyword `timeout`, if it has none.
        """
        has_timeout = "timeout" in inspect.signature(method).parameters

        async def within(self, /, *arguments, timeout, **keywords):
            with deadline.timeout(timeout):
                return await method(self, *arguments, **keywords)

        @functools.wraps(method)
        def drive(self, /, *arguments, **keywords):
            if keywords and not has_timeout and "timeout" in keywords:
                return self._transport.drive(within(self, *arguments, **keywords))
            return self._transport.drive(method(self, *arguments, **keywords))

        return drive


def spread(record: Callable[P, T]) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Has a function of one record take that record's fields instead."""

    def decorate(function: Callable[[T], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            return function(record(*arguments, **keywords))

        returned = inspect.signature(function).return_annotation
        call.__signature__ = inspect.signature(record).replace(return_annotation=returned)  # type: ignore[attr-defined]
        return call

    return decorate


class Scoped(Remote[Mode]):
    """Serves `with` on the blocking client, and `async with` on the asyncio one."""

    def _enter(self) -> None:
        pass

    @abc.abstractmethod
    async def _leave(self, *, cleanly: bool) -> None: ...

    def __enter__(self) -> Self:
        if not self._transport.blocks:
            raise TypeError("this object comes from deviced.aio; use `async with`")
        self._enter()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._transport.drive(self._leave(cleanly=kind is None))

    async def __aenter__(self) -> Self:
        if self._transport.blocks:
            raise TypeError("this object comes from deviced.connect; use `with`, or deviced.aio")
        self._enter()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._leave(cleanly=kind is None)


S = TypeVar("S", bound=Scoped[Any])


class Opening(Generic[S]):
    """An object on its way, for `await` or `async with`."""

    def __init__(self, open_it: Callable[[], Coroutine[Any, Any, S]]) -> None:
        self._open = open_it

    def __await__(self) -> Generator[Any, None, S]:
        return self._open().__await__()

    async def __aenter__(self) -> S:
        self._opened = await self._open()
        return await self._opened.__aenter__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._opened.__aexit__(kind)
