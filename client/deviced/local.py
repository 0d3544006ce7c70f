"""A private server, for tests, notebooks and examples."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from deviced.common.errors import DeadlineExceeded, Unavailable
from deviced.session import deadline
from deviced.session.threads import abandonable

_READY = "deviced-server is listening on "
_STOP_SECONDS = 15


@contextlib.contextmanager
def local_server(*, admin_token: str | None = None, **flags: object) -> Iterator[str]:
    """Runs a server for the block, or until this process dies, and yields its first address.

    The flags are those of `deviced-server`, as in `host_devices=2`. A list repeats its flag, and
    None leaves it to the server.
    """
    with (
        tempfile.TemporaryDirectory(prefix="deviced-") as home,
        tempfile.TemporaryFile("w+") as log,
    ):
        defaults = {
            "listen": f"unix:{home}/socket",
            "log_level": "warning",
            "drain_seconds": 0,
            "state_dir": f"{home}/state",
        }
        command = [sys.executable, "-P", "-m", "deviced_server.main", "--stop-with-stdin"]
        for name, value in (defaults | flags).items():
            values = value if isinstance(value, list | tuple) else [value] * (value is not None)
            command += [f"--{name.replace('_', '-')}={each}" for each in values]
        environment = os.environ | ({"DEVICED_ADMIN_TOKEN": admin_token} if admin_token else {})
        with subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            process_group=0,  # Interrupting a notebook's cell must not stop its server.
        ) as server:
            try:
                if is_ready := (line := _first_line(server)).startswith(_READY):
                    yield line.removeprefix(_READY).rstrip("\n")
            finally:
                _stop(server)
        log.seek(0)
        if not is_ready:
            raise Unavailable(f"the server did not start: {log.read().strip()}", "START_FAILED")
        sys.stderr.write(log.read())


def _first_line(server: "subprocess.Popen[str]") -> str:
    assert server.stdout is not None
    try:
        return abandonable(server.stdout.readline).result(deadline.left())
    except TimeoutError:
        raise DeadlineExceeded("the time ran out while the server was starting") from None


def _stop(server: "subprocess.Popen[str]") -> None:
    server.terminate()
    try:
        server.wait(deadline.left(_STOP_SECONDS))
    except subprocess.TimeoutExpired:
        server.kill()
