"""One folder per kind of device: driver calls, and no policy. Only child processes import it.

Each kind's package has `open_device`, and its `discovery` module has `discover` and `read_state`.
"""

import importlib
from typing import TYPE_CHECKING

from deviced.common.device_name import BACKENDS
from deviced.v1 import device_pb2

if TYPE_CHECKING:
    from deviced_server.backends.driver import Driver


def open_device(device: device_pb2.Device) -> "Driver":
    """Confines this process to the device. Call it before NumPy loads and starts its threads."""
    backend = importlib.import_module(f"{__name__}.{BACKENDS[device.device_type]}")
    driver: Driver = backend.open_device(device)
    return driver
