"""An executor process. Its arguments are the descriptors that `Port` takes."""

import contextlib
import ctypes
import gc
import logging
import os
import signal
import sys

from deviced.common.allocator import keep_message_buffers
from deviced_server.backends.host import open_device
from deviced_server.executor import link_pb2
from deviced_server.executor.port import Port

_PR_SET_PDEATHSIG = 1
_COMPUTE_NICENESS = 10


def serve(port: Port) -> None:
    _, call_id, _, message, _ = port.read_frame()
    device = link_pb2.Call.FromString(message).open
    driver = open_device(device)

    from deviced_server.executor.service import Service  # Loads NumPy, so only now.

    service = Service(port, driver, device)
    keep_message_buffers()
    _yield_to_requests()
    port.post(link_pb2.Reply(), call_id)
    port.flush()
    # A batch makes thousands of objects at once, and reference counts free them all.
    gc.freeze()
    gc.set_threshold(50_000)
    service.serve()


def _yield_to_requests() -> None:
    """Lowers the priority of the threads that compute, so that the server stays quick to answer."""
    niceness = os.getpriority(os.PRIO_PROCESS, 0) + _COMPUTE_NICENESS
    for thread in map(int, os.listdir("/proc/self/task")):
        if thread != os.getpid():
            os.setpriority(os.PRIO_PROCESS, thread, niceness)


if __name__ == "__main__":
    # End of file alone goes unseen while native code holds the interpreter. It does cover a
    # server that died before this line.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    logging.basicConfig(format=f"%(asctime)s %(levelname)s executor {os.getpid()}: %(message)s")
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Port(*map(int, sys.argv[1:])))
    os._exit(0)
