"""The executor's end of one models' process. Any thread may call it, and it blocks."""

import contextlib
import io
import math
import mmap
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from deviced.common.errors import Cancelled, Error
from deviced.common.shared_memory import Bytes
from deviced.common.spec import Shape
from deviced.v1.device_pb2 import Device
from deviced.v1.primitive_pb2 import TensorInfo
from deviced_server.executor.account import Account
from deviced_server.executor.models.channel import Channel, Load, Run
from deviced_server.executor.models.files import ModelFiles
from deviced_server.executor.process import describe_exit, spawn
from deviced_server.executor.work import Failure

_LOADING_SECONDS = 600
_STOPPING_SECONDS = 5
_WATCH_SECONDS = 0.02
# What the process may take besides its identity's memory: for itself, and for loading.
_OWN_BYTES = 256 << 20
_COPIES_WHILE_LOADING = 3

Signature = tuple[list[TensorInfo], list[TensorInfo]]


class ProcessLost(Exception):
    """Its text says how the process ended."""


class ProcessTooLarge(ProcessLost):
    pass


class Interruption:
    """Lets another thread stop a run between two nodes, or failing that, with its process."""

    def __init__(self) -> None:
        self.deadline = math.inf
        self._lock = threading.Lock()
        self._channel: Channel | None = None

    def set(self) -> None:
        with self._lock:
            self.deadline = min(self.deadline, time.monotonic() + _STOPPING_SECONDS)
            if self._channel:
                self._channel.hang_up()

    def check(self) -> None:
        if self.deadline < math.inf:
            raise Cancelled("the model was stopped")

    @contextlib.contextmanager
    def watching(self, channel: Channel) -> Iterator[None]:
        with self._lock:
            self.check()
            self._channel = channel
        try:
            yield
        finally:
            with self._lock:
                self._channel = None
            self.check()  # A channel that has been hung up says nothing of its process.


class _Resident(NamedTuple):
    signature: Signature
    channel: Channel


class ModelProcess:
    """It ends with the last reference to it, and unloads a model with the last to its files."""

    def __init__(self, device: Device, account: Account) -> None:
        self._device, self._account = device, account
        self._control, theirs = socket.socketpair()
        with theirs:
            self._child = spawn("deviced_server.executor.models.child", theirs.fileno())
        weakref.finalize(self, self._child.kill)
        self._sizes = io.FileIO(f"/proc/{self._child.pid}/statm")
        threading.Thread(target=self._child.wait, name="reaper", daemon=True).start()
        self._verdict: tuple[type[ProcessLost], str] | None = None  # If it was killed for cause.
        self._loaded = weakref.WeakKeyDictionary[ModelFiles, _Resident]()
        self._idle: list[Channel] = []

    @property
    def has_ended(self) -> bool:
        return self._child.returncode is not None

    def load(self, files: ModelFiles) -> Signature:
        if files not in self._loaded:
            with files.loading, self._noticing_loss():
                if files not in self._loaded:
                    self._loaded[files] = files.loaded_by(partial(self._load, files))
        return self._loaded[files].signature

    def run(
        self,
        files: ModelFiles,
        inputs: Sequence[tuple[Shape, Bytes]],
        take_outputs: Callable[[list[Shape], Channel], None],
        interruption: Interruption,
    ) -> None:
        """`take_outputs` must read all their bytes from the channel, or raise."""
        self.load(files)
        with self._noticing_loss():
            channel = self._idle_channel()
            with interruption.watching(channel):
                channel.send(Run(files.number, [x for x, _ in inputs]), (x for _, x in inputs))
                take_outputs(self._reply(channel, files, lambda: interruption.deadline), channel)
        self._idle.append(channel)

    def _load(self, files: ModelFiles, file: Path) -> _Resident:
        channel, device = self._new_channel(), self._device.SerializeToString()
        channel.send(
            Load(files.number, file, files.nbytes, files.brought, device, self._memory_limit)
        )
        deadline = time.monotonic() + _LOADING_SECONDS
        signature = self._reply(channel, files, lambda: deadline)
        files.brought = None
        return _Resident(signature, channel)

    def _idle_channel(self) -> Channel:
        try:
            return self._idle.pop()
        except IndexError:
            return self._new_channel()

    def _new_channel(self) -> Channel:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return Channel(ours)

    def _reply(self, channel: Channel, files: ModelFiles, deadline: Callable[[], float]) -> Any:
        has_come = False
        while not has_come:
            has_come = channel.wait_for(select.POLLIN, _WATCH_SECONDS)
            if self._is_too_large(files):
                self._kill(ProcessTooLarge, f"took far more than its {self._memory_limit:,} bytes")
            if time.monotonic() > deadline():
                self._kill(ProcessLost, "ran out of time")
        if isinstance(reply := channel.receive(), Failure):
            raise Error.from_proto(reply)
        return reply

    @property
    def _memory_limit(self) -> int:
        return int(min(self._device.memory_limit, self._account.limit))

    def _is_too_large(self, in_use: ModelFiles) -> bool:
        """On a card, the provider keeps to the limit itself."""
        _, resident, of_files, *_ = map(int, os.pread(self._sizes.fileno(), 256, 0).split())
        excess = (resident - of_files) * mmap.PAGESIZE - self._memory_limit - _OWN_BYTES
        if excess <= 0 or not self._account.is_host:
            return False
        models = {in_use, *(each() for each in self._loaded.keyrefs())}
        return excess > _COPIES_WHILE_LOADING * sum(each.nbytes for each in models if each)

    def _kill(self, kind: type[ProcessLost], cause: str) -> NoReturn:
        self._verdict = kind, cause
        self._child.kill()
        self._child.wait()
        raise EOFError

    @contextlib.contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError, ProcessLookupError):
            self._child.kill()
            status = self._child.wait()
            kind, cause = self._verdict or (ProcessLost, describe_exit(status))
            raise kind(f"ONNX Runtime {cause}") from None
