"""NVIDIA's cards, through CuPy and NVIDIA's own bindings."""

import os
from typing import TYPE_CHECKING

from deviced.v1 import device_pb2

if TYPE_CHECKING:
    from deviced_server.backends.driver import Driver


def open_device(device: device_pb2.Device) -> "Driver":
    os.environ["CUDA_VISIBLE_DEVICES"] = device.description.identity

    from deviced_server.backends.accelerator.driver import AcceleratorDriver
    from deviced_server.backends.cuda.platform import CudaPlatform

    return AcceleratorDriver(CudaPlatform(device.description), device)
