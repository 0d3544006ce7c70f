"""Some peers try to reach the outside unasked, so they run where there is only loopback."""

import fcntl
import socket
import struct
import subprocess
import sys

NAMESPACE = ["unshare", "--map-root-user", "--net"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def stay_on_loopback() -> bool:
    """Runs this program again in a network namespace. Returns False if none can be made."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        return True
    if subprocess.run([*NAMESPACE, "true"]).returncode == 0:
        sys.exit(subprocess.run([*NAMESPACE, sys.executable, *sys.argv]).returncode)
    return False
