"""An immutable array on a device."""

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from deviced.common.spec import Spec
from deviced.habits.methods import Habits
from deviced.objects import current, downloads
from deviced.objects.handle import Handle

if TYPE_CHECKING:
    from deviced.objects.executor import Executor


class Array(Handle, Habits):
    """Its memory is freed once nothing refers to it, here or in queued work.

    NumPy's operators, methods and functions work on it, and queue on the current stream.
    """

    __slots__ = ("_spec", "_stream")

    _RANK = 1

    def __init__(self, executor: "Executor[Any]", handle: int, spec: Spec) -> None:
        self._executor = executor
        self._handle = handle
        self._spec = spec

    def free(self) -> None:
        """Gives the array up now. Work that is already queued still gets it."""
        self._release()

    def __repr__(self) -> str:
        state = "" if self._handle else ", freed"
        return f"<Array {self._spec} on {self._executor.device.local_name}{state}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("an Array's values are on its device; download it to use them here")

    __float__ = __int__ = __complex__ = __bool__

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        session = self._executor._session
        if not session.transport.blocks:
            raise TypeError("this would block the event loop; use `await stream.download(array)`")
        if copy is False:
            raise ValueError(
                "an Array's values are on its device, and cannot be had without a copy"
            )
        download = downloads.download(self._executor, self._live_handle(), self._spec)
        return np.asarray(session.drive(download), dtype)

    def _run(self, name: str, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        # Arrays keep a default stream alive. If its executor did, the two would form a cycle, and
        # a client that is dropped would hold its lease until the next garbage collection.
        self._stream = stream = current.stream_on(self._executor)
        result = stream.run(name, *operands, **attributes)
        if type(result) is Array:
            result._stream = stream
        return result
