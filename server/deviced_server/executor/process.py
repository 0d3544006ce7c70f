"""Starts the server's children. They are exec'd, never forked: gRPC does not survive a fork."""

import ctypes
import os
import signal
import subprocess
import sys
import threading

from deviced.common.errors import Unavailable

_PROBE_SECONDS = 30
_PR_SET_PDEATHSIG = 1
_COMPUTE_NICENESS = 10


def probe(*question: object) -> bytes:
    """Runs `backends.probe`. A driver's crash or hang costs only that child."""
    command = _python("deviced_server.backends.probe", *question)
    try:
        done = subprocess.run(
            command,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(
            f"the probe did not end within {_PROBE_SECONDS} s", "PROBE_FAILED"
        ) from None
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        message = f"the probe {describe_exit(done.returncode)}{last_line and f': {last_line}'}"
        raise Unavailable(message, "PROBE_FAILED")
    return done.stdout


def spawn(module: str, *descriptors: int) -> subprocess.Popen[bytes]:
    """Call it on a thread that lasts: the kernel kills the child when that thread ends."""
    return subprocess.Popen(
        _python(module, *descriptors),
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
    if status == -signal.SIGALRM:
        return "ran out of time"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _python(module: str, *arguments: object) -> list[str]:
    # -P: a stray numpy.py in the server's working directory must not be imported.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def _environment() -> dict[str, str]:
    """The server's settings hold its token, and children need none of them."""
    return {name: value for name, value in os.environ.items() if not name.startswith("DEVICED_")}
