"""Tries a model that is new to the server, so that one that crashes ONNX Runtime does so here.

It takes the model's file and the paths of its others, and prints any reason to refuse it.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

from deviced.common.errors import Error, InvalidArgument
from deviced.common.onnx_files import external_files
from deviced_server.backends.onnx import HostProvider, Session
from deviced_server.executor.process import die_with_parent

_MOST_SECONDS = 600


def try_model(file: Path, brought: list[str]) -> None:
    if missing := set(external_files(file.read_bytes())) - set(brought):
        raise InvalidArgument(f"the model refers to {min(missing)!r}, and did not bring it")
    with contextlib.suppress(Error, MemoryError):  # The device's own provider has the last word.
        Session(file, HostProvider(), threads=1)


if __name__ == "__main__":
    die_with_parent()
    signal.alarm(_MOST_SECONDS)
    try:
        try_model(Path(sys.argv[1]), sys.argv[2:])
    except InvalidArgument as refusal:
        print(refusal, end="", flush=True)
    os._exit(0)
