"""OpenCL devices, through PyOpenCL."""

import os
from typing import TYPE_CHECKING

from deviced.v1 import device_pb2

if TYPE_CHECKING:
    from deviced_server.backends.driver import Driver

os.environ["PYOPENCL_NO_CACHE"] = "1"  # The state directory is the one place for binaries.


def open_device(device: device_pb2.Device) -> "Driver":
    from deviced_server.backends.accelerator.driver import AcceleratorDriver
    from deviced_server.backends.opencl.platform import OpenClPlatform

    return AcceleratorDriver(OpenClPlatform(device.description), device)
