"""Starts the server's children. They are exec'd, never forked: gRPC does not survive a fork."""

import os
import signal
import subprocess
import sys

from deviced.common.errors import Unavailable
from deviced.v1 import device_pb2

_PROBE_SECONDS = 60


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
