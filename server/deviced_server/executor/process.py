"""Starts the server's children. They are exec'd, never forked: gRPC does not survive a fork."""

import ctypes
import os
import signal
import subprocess
import sys
import threading

from deviced.common.errors import Unavailable
from deviced.v1 import device_pb2

_PROBE_SECONDS = 60
_PR_SET_PDEATHSIG = 1
_COMPUTE_NICENESS = 10


def probe_devices(host_devices: int, host_memory: int) -> list[device_pb2.Device]:
    """Returns this machine's devices under local names. A driver's crash costs only a child."""
    command = _python("deviced_server.backends.probe", host_devices, host_memory)
    try:
        found = subprocess.check_output(command, env=_environment(), timeout=_PROBE_SECONDS)
    except subprocess.SubprocessError as failure:
        raise Unavailable(f"cannot discover this machine's devices: {failure}") from None
    return list(device_pb2.ListDevicesResponse.FromString(found).devices)


def spawn_executor(*descriptors: int) -> subprocess.Popen[bytes]:
    """Call it on the main thread: the kernel kills the child when the calling thread ends."""
    return subprocess.Popen(
        _python("deviced_server.executor", *descriptors),
        env=_environment(),
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        process_group=0,  # Ctrl-C is for the server, which drains first.
    )


def run_compiler(request: bytes) -> bytes:
    """Call it on a thread that outlives the call."""
    command = _python("deviced_server.executor.compiler_child")
    done = subprocess.run(command, input=request, stdout=subprocess.PIPE)
    if done.returncode:
        raise Unavailable(f"the compiler {describe_exit(done.returncode)}", "COMPILER_LOST")
    return done.stdout


def die_with_parent() -> None:
    """A busy child does not see end of file. That does cover a parent that has died already."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def yield_to_requests(thread: int = 0) -> None:
    """Lowers the priority of a thread that computes, so that the server stays quick to answer."""
    niceness = os.getpriority(os.PRIO_PROCESS, os.getpid()) + _COMPUTE_NICENESS
    os.setpriority(os.PRIO_PROCESS, thread or threading.get_native_id(), niceness)


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _python(module: str, *arguments: object) -> list[str]:
    # -P: a stray numpy.py in the server's working directory must not be imported.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def _environment() -> dict[str, str]:
    """The server's settings hold its token, and children need none of them."""
    return {name: value for name, value in os.environ.items() if not name.startswith("DEVICED_")}
