"""A models' process. Its argument is the socket on which it is given a socket for each channel."""

import contextlib
import os
import resource
import select
import socket
import sys
import threading
import weakref
from pathlib import Path

import numpy as np

from deviced.common.allocator import keep_message_buffers, return_freed_memory
from deviced.common.errors import InvalidArgument
from deviced.common.onnx_files import external_files
from deviced.common.shared_memory import bytes_of
from deviced.v1.device_pb2 import Device
from deviced_server.backends import onnx
from deviced_server.executor.models.channel import Channel, Load, Run
from deviced_server.executor.process import die_with_parent
from deviced_server.executor.work import describe_failure

_MOST_THREADS = 1024
_SMALL_BYTES = 16 << 20

_sessions = weakref.WeakValueDictionary[int, onnx.Session]()


def serve(channel: Channel) -> None:
    try:
        request = channel.receive()
        if isinstance(request, Load):
            _keep_loaded(channel, request)
        else:
            _run_each(channel, request)
    except (EOFError, ConnectionError):
        pass
    return_freed_memory()


def _keep_loaded(channel: Channel, wanted: Load) -> None:
    try:
        if wanted.brought is not None:
            _check_references(wanted.file, wanted.brought)
        device = Device.FromString(wanted.device)
        session = onnx.Session(wanted.file, device, _threads(wanted, device), wanted.memory_limit)
    except Exception as exception:
        channel.send(describe_failure(exception))
        return
    _sessions[wanted.model] = session
    return_freed_memory()  # Loading takes twice what stays.
    channel.send((session.inputs, session.outputs))
    channel.wait_for(select.POLLRDHUP)


def _threads(wanted: Load, device: Device) -> int:
    """Each model has threads of its own, and a cache of small ones could use up the machine's."""
    cores = device.description.core_count if device.device_type == "CPU" else 1
    is_crowded = len(_sessions) * cores >= _MOST_THREADS
    return 1 if is_crowded and wanted.nbytes < _SMALL_BYTES else cores


def _check_references(file: Path, brought: list[str]) -> None:
    if missing := set(external_files(file.read_bytes())) - set(brought):
        message = f"the model refers to {min(missing)!r}, and did not bring it"
        raise InvalidArgument(message, "BAD_MODEL")


def _run_each(channel: Channel, request: Run) -> None:
    def stop_on_hang_up() -> None:
        channel.wait_for(select.POLLRDHUP)
        options.terminate = True  # A model may loop for ever.

    options = onnx.run_options()
    threading.Thread(target=stop_on_hang_up).start()
    while True:
        _run(channel, request, options)
        request = channel.receive()


def _run(channel: Channel, request: Run, options: object) -> None:
    session = _sessions[request.model]
    inputs = list(map(np.empty, request.shapes, session.input_types))
    for each in inputs:
        channel.fill(bytes_of(each))
    with contextlib.ExitStack() as until_sent:
        try:
            outputs = until_sent.enter_context(session.running(options, inputs))
        except Exception as exception:
            channel.send(describe_failure(exception))
        else:
            channel.send([shape for shape, _ in outputs], [data for _, data in outputs])


def _end_on_a_fault(fault: threading.ExceptHookArgs) -> None:
    """Or the executor would wait for that thread's reply for ever."""
    threading.__excepthook__(fault)
    os._exit(1)


if __name__ == "__main__":
    die_with_parent()
    keep_message_buffers()
    threading.excepthook = _end_on_a_fault
    # A client can crash it at will, and must not fill the disk so, or have others killed for it.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    control = socket.socket(fileno=int(sys.argv[1]))
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=serve, args=[Channel(socket.socket(fileno=descriptors[0]))]).start()
    os._exit(0)
