"""An executor process. Its arguments are the descriptors that `Port` takes."""

import contextlib
import gc
import os
import sys
from functools import partial
from typing import NoReturn

from deviced.common.allocator import keep_message_buffers, use_one_arena
from deviced_server import logs
from deviced_server.backends import open_device
from deviced_server.executor import link_pb2
from deviced_server.executor.port import Port
from deviced_server.executor.process import die_with_parent, yield_to_requests

# How long a thread that plans a graph may keep the others waiting.
_SWITCH_SECONDS = 0.0005


def serve(port: Port) -> None:
    _, call_id, _, message, _ = port.read_frame()
    opening = link_pb2.Call.FromString(message).open
    logs.start("warning", opening.logs_json, executor_pid=os.getpid())
    try:
        driver = open_device(opening.device)
        driver.start(partial(_give_up, port))
    except Exception as exception:
        _give_up(port, repr(exception))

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


def _give_up(port: Port, cause: str) -> NoReturn:
    """The device is of no more use to this process. The server reads the note."""
    port.staging.note = f"on the error '{cause}' {port.staging.note}"
    os._exit(1)


if __name__ == "__main__":
    die_with_parent()
    use_one_arena()
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Port(*map(int, sys.argv[1:])))
    os._exit(0)
