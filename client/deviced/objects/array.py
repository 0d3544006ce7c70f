"""An immutable array on a device."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from deviced.common.spec import Spec
from deviced.objects import downloads
from deviced.objects.handle import Handle

if TYPE_CHECKING:
    from deviced.objects.executor import Executor


class Array(Handle):
    """Its memory is freed once nothing refers to it, here or in queued work."""

    __slots__ = ("_spec",)

    def __init__(self, executor: "Executor[Any]", handle: int, spec: Spec) -> None:
        self._executor = executor
        self._handle = handle
        self._spec = spec

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def size(self) -> int:
        return self._spec.size

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    def free(self) -> None:
        """Gives the array up now. Work that is already queued still gets it."""
        self._release()

    def __repr__(self) -> str:
        state = "" if self._handle else ", freed"
        return f"<Array {self._spec} on {self._executor.device.local_name}{state}>"

    def __bool__(self) -> bool:
        raise TypeError("an Array's values are on its device; download it to test them")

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

    # NumPy's functions refuse an Array, rather than download it unseen.
    __array_ufunc__ = None

    def __array_function__(self, *_: object) -> Any:
        return NotImplemented
