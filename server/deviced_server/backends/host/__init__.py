"""The host CPU, through NumPy, SciPy and LLVM."""

import os
import warnings
from typing import TYPE_CHECKING

from deviced.v1 import device_pb2

if TYPE_CHECKING:
    from deviced_server.backends.driver import Driver


def open_device(device: device_pb2.Device) -> "Driver":
    """Confines this process to the device. Call it before NumPy loads and starts its threads."""
    os.sched_setaffinity(0, device.locality.cpus)
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = str(device.description.core_count)
    # Overflow and NaN are results, and nobody reads this process's warnings about them.
    warnings.simplefilter("ignore", RuntimeWarning)

    from deviced_server.backends.host.driver import HostDriver

    return HostDriver(device.description)
