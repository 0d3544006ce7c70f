"""One folder per kind of device: driver calls, and no policy. Only child processes import it.

Each has a `backend.toml`, `open_device`, and a module `discovery` with `discover` and `read_state`.
"""

import importlib
from typing import TYPE_CHECKING

from deviced.v1 import device_pb2
from deviced_server.backend_list import BACKENDS

if TYPE_CHECKING:
    from deviced_server.backends.driver import Driver


def open_device(device: device_pb2.Device) -> "Driver":
    """Confines this process to the device. Call it before NumPy loads and starts its threads."""
    backend = importlib.import_module(f"{__name__}.{BACKENDS[device.device_type]}")
    driver: Driver = backend.open_device(device)
    return driver
