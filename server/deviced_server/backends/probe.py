"""The probe child: asks one back end one thing, writes the answer to standard output, and exits.

probe discover BACKEND ARGUMENT...    a Finding
probe state BACKEND DEVICE            a DeviceState, for a Device in hexadecimal
"""

import importlib
import os
import sys

from deviced.v1.device_pb2 import Device

if __name__ == "__main__":
    question, backend, *arguments = sys.argv[1:]
    with open(os.dup(1), "wb") as output:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Drivers print.
        discovery = importlib.import_module(f"deviced_server.backends.{backend}.discovery")
        if question == "discover":
            answer = discovery.discover(*map(int, arguments))
        else:
            answer = discovery.read_state(Device.FromString(bytes.fromhex(*arguments)))
        output.write(answer.SerializeToString())
    os._exit(0)  # Some drivers crash on the way out.
