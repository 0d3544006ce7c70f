"""An executor process. Its argument is the descriptor of its link to the server."""

import contextlib
import ctypes
import logging
import os
import signal
import sys

from deviced_server.backends.host import open_device
from deviced_server.executor import link_pb2
from deviced_server.executor.port import Port

_PR_SET_PDEATHSIG = 1


def serve(port: Port) -> None:
    opening, _ = port.read_call()
    driver = open_device(opening.open)

    from deviced_server.executor.service import Service  # Loads NumPy, so only now.

    service = Service(port, driver, opening.open)
    port.post(link_pb2.Reply(id=opening.id))
    port.flush()
    service.serve()


if __name__ == "__main__":
    # End of file alone goes unseen while native code holds the interpreter. It does cover a
    # server that died before this line.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    logging.basicConfig(format=f"%(asctime)s %(levelname)s executor {os.getpid()}: %(message)s")
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Port(int(sys.argv[1])))
    os._exit(0)
