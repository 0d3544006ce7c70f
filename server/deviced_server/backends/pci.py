"""Where a card sits in its machine."""

from pathlib import Path

from deviced.v1.device_pb2 import DeviceLocality


def locality(address: str, root: Path = Path("/")) -> DeviceLocality:
    """Takes an address as drivers spell it, such as "00000000:3B:00.0"."""
    domain, _, rest = address.lower().partition(":")
    found = DeviceLocality(pci_address=f"{int(domain, 16):04x}:{rest}")
    file = root / "sys/bus/pci/devices" / found.pci_address / "numa_node"
    if file.exists() and (node := int(file.read_text())) >= 0:
        found.numa_nodes.append(node)
    return found
