"""An executor process. Its arguments are the descriptors that `Port` takes."""

import contextlib
import gc
import logging
import os
import sys

from deviced.common.allocator import keep_message_buffers
from deviced_server.backends.host import open_device
from deviced_server.executor import link_pb2
from deviced_server.executor.port import Port
from deviced_server.executor.process import die_with_parent, yield_to_requests

# How long a thread that plans a graph may keep the others waiting.
_SWITCH_SECONDS = 0.0005


def serve(port: Port) -> None:
    _, call_id, _, message, _ = port.read_frame()
    opening = link_pb2.Call.FromString(message).open
    driver = open_device(opening.device)

    from deviced_server.executor.service import Service  # Loads NumPy, so only now.

    service = Service(port, driver, opening)
    keep_message_buffers()
    for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
        yield_to_requests(thread)
    sys.setswitchinterval(_SWITCH_SECONDS)
    port.post(link_pb2.Reply(), call_id)
    port.flush()
    # A batch makes thousands of objects at once, and reference counts free them all.
    gc.freeze()
    gc.set_threshold(50_000)
    service.serve()


if __name__ == "__main__":
    die_with_parent()
    logging.basicConfig(format=f"%(asctime)s %(levelname)s executor {os.getpid()}: %(message)s")
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Port(*map(int, sys.argv[1:])))
    os._exit(0)
