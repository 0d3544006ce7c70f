"""Plain facts that the server reports. The .proto files describe each field."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from google.protobuf.message import Message

from deviced.v1 import device_pb2, identity_pb2

if TYPE_CHECKING:
    from deviced.common.descriptors import Descriptor

T = TypeVar("T")


class ComputeCapability(NamedTuple):
    major: int
    minor: int


@dataclass(frozen=True)
class DataCache:
    level: int
    size_bytes: int
    line_bytes: int


@dataclass(frozen=True)
class DeviceDescription:
    model: str
    architecture: str
    core_count: int
    vector_features: tuple[str, ...]
    caches: tuple[DataCache, ...]
    cuda_compute_capability: ComputeCapability
    rocm_compute_capability: str
    clock_hz: int
    memory_bandwidth: int
    vector_bytes: int
    identity: str
    driver_version: str
    lacks: tuple[str, ...]
    max_block_threads: int
    max_shared_bytes: int


@dataclass(frozen=True)
class DeviceLocality:
    numa_nodes: tuple[int, ...]
    cpus: tuple[int, ...]
    pci_address: str


@dataclass(frozen=True)
class Device:
    name: str
    device_type: str
    memory_limit: int
    locality: DeviceLocality = dataclasses.field(repr=False)
    incarnation: int = dataclasses.field(repr=False)
    physical_device_desc: str
    description: DeviceDescription = dataclasses.field(repr=False)
    fault: str = dataclasses.field(repr=False)

    @property
    def healthy(self) -> bool:
        return not self.fault

    @property
    def local_name(self) -> str:
        """Such as "CPU:0"."""
        return self.name.rpartition("/device:")[2]


@dataclass(frozen=True)
class DeviceProcess:
    pid: int
    memory_used: int


@dataclass(frozen=True)
class DeviceState:
    memory_in_use: int
    memory_used: int | None
    memory_total: int | None
    utilisation: float | None
    temperature_celsius: float | None
    power_watts: float | None
    other_processes: tuple[DeviceProcess, ...]


@dataclass(frozen=True)
class Finding:
    backend: str
    devices: tuple[Device, ...]
    problems: tuple[str, ...]


@dataclass(frozen=True)
class ExecutorStats:
    memory_in_use: int
    memory_peak: int
    memory_pooled: int
    streams: int
    queued_commands: int
    commands: int
    busy_seconds: float


@dataclass(frozen=True)
class CacheStats:
    size: int
    capacity: int
    bytes: int
    byte_capacity: int
    hits: int
    misses: int
    builds: int
    evictions: int
    disk_hits: int


@dataclass(frozen=True)
class CacheEntry:
    executor_id: int
    descriptor: "Descriptor"
    digest: str
    size_bytes: int
    hits: int


@dataclass(frozen=True)
class ContainerInfo:
    device: str
    name: str
    resources: int
    size_bytes: int
    owner: str
    shared_with: tuple[str, ...]


@dataclass(frozen=True)
class ClientInfo:
    id: int
    name: str
    pid: int
    peer: str
    attached: bool
    age_seconds: float
    streams: int
    arrays: int
    array_bytes: int
    identity: str
    queued_commands: int
    busy_seconds: float


@dataclass(frozen=True)
class ServerInfo:
    version: str
    pid: int
    task_name: str
    uptime_seconds: float
    limits: dict[str, int]
    addresses: tuple[str, ...]
    ca: str
    metrics_address: str


@dataclass(frozen=True)
class Identity:
    name: str
    role: str
    quotas: dict[str, int | None]


def record(kind: type[T], message: Message, /, **converted: Any) -> T:
    """Fills a record from the message's fields of the same names, except those given."""
    plain = {name: getattr(message, name) for name in kind.__annotations__ if name not in converted}
    return kind(**plain, **converted)


def identity_record(identity: identity_pb2.Identity) -> Identity:
    role = identity_pb2.Role.Name(identity.role).removeprefix("ROLE_").lower()
    names = identity.quotas.DESCRIPTOR.fields_by_name
    return Identity(identity.name, role, {x: getattr(identity.quotas, x) or None for x in names})


def state_record(state: device_pb2.DeviceState) -> DeviceState:
    told = {field.name for field, _ in state.ListFields()}
    untold = (x.name for x in state.DESCRIPTOR.fields if x.has_presence and x.name not in told)
    others = tuple(record(DeviceProcess, each) for each in state.other_processes)
    return record(DeviceState, state, **dict.fromkeys(untold), other_processes=others)


def device_record(device: device_pb2.Device) -> Device:
    return _device_record(device.SerializeToString())


@functools.lru_cache(256)
def _device_record(encoded: bytes) -> Device:
    device = device_pb2.Device.FromString(encoded)
    description, locality = device.description, device.locality
    return record(
        Device,
        device,
        locality=DeviceLocality(
            tuple(locality.numa_nodes), tuple(locality.cpus), locality.pci_address
        ),
        description=record(
            DeviceDescription,
            description,
            vector_features=tuple(description.vector_features),
            lacks=tuple(description.lacks),
            caches=tuple(record(DataCache, each) for each in description.caches),
            cuda_compute_capability=record(ComputeCapability, description.cuda_compute_capability),
        ),
    )
