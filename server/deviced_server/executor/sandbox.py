"""Runs users' own kernels against a timeout, and with what they print caught."""

import contextlib
import ctypes
import fcntl
import os
import signal
from collections.abc import Iterator

from deviced.common import limits
from deviced_server.executor.staging import Staging

# A pipe leaves the rest of a page unused where a write does not fit it.
_PIPE_BYTES = 4 * limits.MAX_PRINTED_BYTES


class Sandbox:
    """For one thread. It takes over the process's standard output, where drivers print."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._flush = ctypes.CDLL(None).fflush
        # A pipe that never blocks drops what does not fit, so a kernel may print without end.
        self._printed, inlet = os.pipe2(os.O_NONBLOCK)
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.dup2(inlet, 1)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    @contextlib.contextmanager
    def running(self, name: str, timeout: float, printed: list[str]) -> Iterator[None]:
        """Only the end of its process stops a kernel, and SIGALRM needs no thread to be free."""
        self._staging.note = f"while running the kernel {name}, with a timeout of {timeout:g} s"
        signal.setitimer(signal.ITIMER_REAL, timeout)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            self._staging.note = ""
            printed.append(self._take_output())

    def _take_output(self) -> str:
        self._flush(None)
        try:
            printed = os.read(self._printed, _PIPE_BYTES)
        except BlockingIOError:
            return ""
        text = printed[: limits.MAX_PRINTED_BYTES].decode(errors="replace")
        return text + "\n[further output was dropped]\n" * (len(printed) > limits.MAX_PRINTED_BYTES)
