"""Loads a model that is new to the server, so that one that crashes ONNX Runtime does so here."""

import contextlib
import os
import sys
from pathlib import Path

from deviced.common.errors import Error
from deviced_server.backends.onnx import HostProvider, Session
from deviced_server.executor.process import die_with_parent

if __name__ == "__main__":
    die_with_parent()
    with contextlib.suppress(Error, MemoryError):  # The real load will say the same.
        Session(Path(sys.argv[1]), HostProvider(), threads=1)
    os._exit(0)
