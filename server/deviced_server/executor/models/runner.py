"""Runs one identity's models, so that one that ends its process fails nobody else's work."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from deviced.common import limits
from deviced.common.errors import InvalidArgument, ResourceExhausted
from deviced.v1.device_pb2 import Device
from deviced_server import logs
from deviced_server.executor.account import Account
from deviced_server.executor.models.files import ModelFiles
from deviced_server.executor.models.process import ModelProcess, ProcessLost, ProcessTooLarge

T = TypeVar("T")


class _Post:
    """A process, and when that has ended, the next."""

    def __init__(self, start: Callable[[], ModelProcess]) -> None:
        self.turn = threading.Lock()
        self._start = start
        self._starting = threading.Lock()
        self._process: ModelProcess | None = None

    def process(self) -> ModelProcess:
        with self._starting:
            if self._process is None or self._process.has_ended:
                self._process = self._start()
            return self._process


class Runner:
    """The identity's models keep it, and so its process, from ending."""

    def __init__(self, device: Device, account: Account) -> None:
        self.account = account
        self._start = partial(ModelProcess, device, account)
        self._usual = _Post(self._start)
        self._spares = weakref.WeakValueDictionary[None, _Post]()  # One, while anybody needs it.
        self._models = weakref.WeakSet[ModelFiles]()
        self._lock = threading.Lock()

    def admit(self, files: ModelFiles) -> None:
        """Mappings and descriptors are the executor's, and all identities need some."""
        with self._lock:
            if (count := len(files) + sum(map(len, self._models))) > limits.MAX_LOADED_MODEL_FILES:
                name = self.account.terms.name
                raise limits.over_quota(name, "model_files", count, limits.MAX_LOADED_MODEL_FILES)
            self._models.add(files)

    def attempt(self, work: Callable[[ModelProcess], T], failure: str, reason: str) -> T:
        """Nothing tells whose work has ended a process, so each is done again, alone in another."""
        try:
            return work(self._usual.process())
        except ProcessLost as loss:
            logs.warning("a models' process ended", identity=self.account.terms.name, cause=loss)
        with self._lock:
            spare = self._spares.setdefault(None, _Post(self._start))
        try:
            with spare.turn:
                return work(spare.process())
        except ProcessTooLarge as loss:
            message = f"{failure}: {loss}"
            raise ResourceExhausted(message, "OUT_OF_MEMORY", quota="memory_bytes") from None
        except ProcessLost as loss:
            raise InvalidArgument(f"{failure}: {loss}", reason) from None
