"""The probe child: writes this machine's devices to standard output, and exits.

Its arguments are the number of host devices, and their memory in all or 0 for the default.
"""

import sys

from deviced.v1 import device_pb2
from deviced_server.backends.host.discovery import discover

if __name__ == "__main__":
    count, memory = map(int, sys.argv[1:])
    found = device_pb2.ListDevicesResponse(devices=discover(count, memory))
    sys.stdout.buffer.write(found.SerializeToString())
