"""The kinds of primitive."""

from deviced.common.graph import Graph
from deviced.common.kernel import Kernel
from deviced.common.ops import Op
from deviced.v1 import primitive_pb2 as pb

Descriptor = Op | Graph | Kernel


def descriptor_from_proto(descriptor: pb.PrimitiveDescriptor) -> Descriptor:
    match descriptor.WhichOneof("kind"):
        case "graph":
            return Graph.from_proto(descriptor.graph)
        case "kernel":
            return Kernel.from_proto(descriptor.kernel)
    return Op.from_proto(descriptor)
