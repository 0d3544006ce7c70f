"""Runs one identity's models, so that one that ends its process fails nobody else's work."""

import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from deviced.common import limits
from deviced.common.errors import InvalidArgument, ResourceExhausted
from deviced.v1.device_pb2 import Device
from deviced_server import logs
from deviced_server.executor.account import Account
from deviced_server.executor.models.files import ModelFiles
from deviced_server.executor.models.process import ModelProcess, ProcessLost, ProcessTooLarge

T = TypeVar("T")

# Each retry loads its model again, so they go a few at a time. One that never ends must not keep
# the rest waiting.
_RETRIES_AT_ONCE = 4
_PATIENCE_SECONDS = 2


class Runner:
    """The identity's models keep it, and so its process, from ending."""

    def __init__(self, device: Device, account: Account) -> None:
        self.account = account
        self._device = device
        self._process: ModelProcess | None = None
        self._models = weakref.WeakSet[ModelFiles]()
        self._lock = threading.Lock()
        self._line = threading.Lock()
        self._places = threading.Semaphore(_RETRIES_AT_ONCE)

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
            return work(self._usual_process())
        except ProcessLost as loss:
            logs.warning("a models' process ended", identity=self.account.terms.name, cause=loss)
        with self._line:
            has_place = self._places.acquire(timeout=_PATIENCE_SECONDS)
        try:
            return work(ModelProcess(self._device, self.account))
        except ProcessTooLarge as loss:
            message = f"{failure}: {loss}"
            raise ResourceExhausted(message, "OUT_OF_MEMORY", quota="memory_bytes") from None
        except ProcessLost as loss:
            raise InvalidArgument(f"{failure}: {loss}", reason) from None
        finally:
            if has_place:
                self._places.release()

    def _usual_process(self) -> ModelProcess:
        with self._lock:
            if self._process is None or self._process.has_ended:
                self._process = ModelProcess(self._device, self.account)
            return self._process
