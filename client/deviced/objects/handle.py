"""Something that the server keeps for as long as this client refers to it."""

from typing import TYPE_CHECKING, NoReturn, Self

from deviced.common.errors import FailedPrecondition, InvalidArgument

if TYPE_CHECKING:
    from deviced.objects.tenancy import Tenancy


class Handle:
    __slots__ = ("_handle", "_tenancy")

    _ENDED = "freed"

    def __init__(self, tenancy: "Tenancy", handle: int) -> None:
        self._tenancy = tenancy
        self._handle = handle  # 0 once it has been given up.

    def __del__(self) -> None:
        if self._handle:
            self._tenancy.queue.free(self._handle)

    # A second object with the same handle would free it under the first.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} belongs to one client; share data through a container")

    def _release(self) -> None:
        handle, self._handle = self._handle, 0
        if handle:
            self._tenancy.queue.free(handle)

    def _live_handle(self) -> int:
        self._tenancy.queue.check_alive()
        if not self._handle:
            kind = type(self).__name__.lower()
            raise FailedPrecondition(f"this {kind} has been {self._ENDED}", "CLOSED")
        return self._handle

    def _handle_on(self, tenancy: "Tenancy") -> int:
        handle = self._live_handle()
        if self._tenancy is not tenancy:
            tenancy.queue.check_alive()
            if self._tenancy.session is not tenancy.session:
                why = "another client; clients share through containers or copy_from"
            else:
                why = f"another executor than {tenancy!r}; copy_from moves arrays between them"
            raise InvalidArgument(f"{self!r} belongs to {why}", "FOREIGN_HANDLE")
        return handle


def check_type(value: object, kinds: type | tuple[type, ...], method: str) -> None:
    if not isinstance(value, kinds):
        names = " or ".join(k.__name__ for k in (kinds if isinstance(kinds, tuple) else [kinds]))
        raise InvalidArgument(f"{method} takes {names}, not {type(value).__name__}", "BAD_TYPE")
