"""The names that `import deviced` offers."""

from deviced.common.device_name import DeviceName
from deviced.common.errors import (
    AlreadyExists,
    Cancelled,
    DeadlineExceeded,
    DeviceLost,
    Error,
    FailedPrecondition,
    InvalidArgument,
    LeaseExpired,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    StateLost,
    Unauthenticated,
    Unavailable,
    Unimplemented,
)
from deviced.common.graph import Graph
from deviced.common.kernel import Kernel
from deviced.common.model import OnnxModel
from deviced.common.ops import Op
from deviced.common.spec import Spec
from deviced.local import local_server
from deviced.objects.array import Array
from deviced.objects.client import Client, connect
from deviced.objects.cluster import Cluster, connect_cluster
from deviced.objects.container import Container
from deviced.objects.event import Event
from deviced.objects.executor import Executor
from deviced.objects.fusion import Explanation, FusionAnalyses
from deviced.objects.launches import InOut, Out
from deviced.objects.primitive import Primitive
from deviced.objects.primitive_cache import PrimitiveCache
from deviced.objects.records import Device
from deviced.objects.stream import Stream
from deviced.session.deadline import timeout
from deviced.tracing.recording import trace

__all__ = [
    "AlreadyExists",
    "Array",
    "Cancelled",
    "Client",
    "Cluster",
    "Container",
    "DeadlineExceeded",
    "Device",
    "DeviceLost",
    "DeviceName",
    "Error",
    "Event",
    "Executor",
    "Explanation",
    "FailedPrecondition",
    "FusionAnalyses",
    "Graph",
    "InOut",
    "InvalidArgument",
    "Kernel",
    "LeaseExpired",
    "NotFound",
    "OnnxModel",
    "Op",
    "Out",
    "PermissionDenied",
    "Primitive",
    "PrimitiveCache",
    "ResourceExhausted",
    "Spec",
    "StateLost",
    "Stream",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
    "connect",
    "connect_cluster",
    "local_server",
    "timeout",
    "trace",
]
