"""An immutable array on a device."""

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from deviced.common.errors import FailedPrecondition
from deviced.common.spec import UNKNOWN, Spec
from deviced.habits.methods import Habits
from deviced.objects import current, downloads
from deviced.objects.handle import Handle
from deviced.objects.uploads import Progress

if TYPE_CHECKING:
    from deviced.objects.tenancy import Tenancy


class Array(Handle, Habits):
    """Its memory is freed once nothing refers to it, here or in queued work.

    NumPy's operators, methods and functions work on it, and queue on the current stream.
    """

    __slots__ = ("_known", "_stream")

    _RANK = 1

    def __init__(self, tenancy: "Tenancy", handle: int, spec: Spec) -> None:
        self._tenancy = tenancy
        self._handle = handle
        self._known = spec

    def spec(self, timeout: float | None = None) -> Any:
        """Returns the shape and type. For a model's output, or an op on one, it waits for them.

        So do `shape` and `dtype` on the blocking client. Under asyncio, await this first.
        """
        return self._tenancy.session.drive(self._await_spec(timeout))

    async def _await_spec(self, timeout: float | None = None) -> Spec:
        if self._known is UNKNOWN:
            promise = self._tenancy.queue.sync(self._live_handle())
            self._known = Spec.from_proto(
                (await self._tenancy.session.answer(promise, timeout)).spec
            )
        return self._known

    @property
    def _spec(self) -> Spec:  # type: ignore[override]
        if self._known is UNKNOWN:
            if not self._tenancy.session.transport.blocks:
                message = (
                    "this needs the shape of an array that has not run; `await array.spec()` first"
                )
                raise FailedPrecondition(message, "UNKNOWN_SHAPE")
            self.spec()
        return self._known

    def __pow__(self, exponent: Any) -> Any:
        if self._known is UNKNOWN and type(exponent) is int and exponent == 2:
            return self._run("square", (self,), {})  # The base class would wait for the rank.
        return Habits.__pow__(self, exponent)

    def free(self) -> None:
        """Gives the array up now. Work that is already queued still gets it."""
        self._release()

    def __repr__(self) -> str:
        state = "" if self._handle else ", freed"
        return f"<Array {self._known} on {self._tenancy.place}{state}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("an Array's values are on its device; download it to use them here")

    __float__ = __int__ = __complex__ = __bool__

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        session = self._tenancy.session
        if not session.transport.blocks:
            raise TypeError("this would block the event loop; use `await stream.download(array)`")
        if copy is False:
            raise ValueError(
                "an Array's values are on its device, and cannot be had without a copy"
            )
        return np.asarray(session.drive(self._download()), dtype)

    async def _download(
        self, out: NDArray[Any] | None = None, progress: Progress | None = None
    ) -> NDArray[Any]:
        tenancy, handle = self._tenancy, self._live_handle()
        may_guess = self._known is UNKNOWN and out is None and progress is None
        if may_guess and (small := await downloads.if_small(tenancy, handle)) is not None:
            self._known = Spec(small.shape, small.dtype)
            return small
        spec = await self._await_spec() if self._known is UNKNOWN else self._known
        try:
            return await downloads.download(tenancy, self._live_handle(), spec, out, progress)
        finally:
            del self  # A cancelled call's traceback can outlive it by long.

    def _run(self, name: str, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        # Arrays keep a default stream alive. If its executor did, the two would form a cycle, and
        # a client that is dropped would hold its lease until the next garbage collection.
        self._stream = stream = current.stream_on(self._tenancy)
        result = stream.run(name, *operands, **attributes)
        if type(result) is Array:
            result._stream = stream
        return result
