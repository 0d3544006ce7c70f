"""Real servers and clients, as processes of their own."""

import asyncio
import contextlib
import inspect
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PATIENCE = 30  # Only a failing test waits this long.


def run(*command, env=None, **options):
    environment = os.environ | (env or {})
    options = {"capture_output": True, "text": True, "timeout": 100} | options
    return subprocess.run(list(map(str, command)), env=environment, **options)


@contextlib.contextmanager
def started(*command, env=None, **options):
    """Yields the process once it has printed a line, which it keeps in `.first_line`."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command, environment = list(map(str, command)), os.environ | (env or {})
    with subprocess.Popen(command, env=environment, text=True, **pipes, **options) as process:
        try:
            process.first_line = process.stdout.readline().strip()
            assert process.first_line, process.stderr.read()
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def server_process(*flags, **options):
    with started(BIN / "deviced-server", *flags, **options) as server:
        server.address = server.first_line.partition(" on ")[2]
        yield server


def script(address, code):
    """The command of a client that has `client`, `executor` and `stream` at hand."""
    prelude = f"""
        import os, sys, time, numpy as np, deviced
        client = deviced.connect({address!r}, name="script")
        executor = client.get_or_create_executor("cpu:0")
        stream = executor.create_stream()
    """
    return sys.executable, "-uc", textwrap.dedent(prelude) + textwrap.dedent(code)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not (await held if inspect.isawaitable(held := condition()) else held):
            await asyncio.sleep(0.01)
