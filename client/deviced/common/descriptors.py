"""The kinds of primitive."""

from deviced.common.graph import Graph
from deviced.common.kernel import Kernel
from deviced.common.model import OnnxModel
from deviced.common.ops import Op
from deviced.common.ops.late import LateOp
from deviced.v1 import primitive_pb2 as pb

Descriptor = Op | Graph | Kernel | OnnxModel | LateOp


def descriptor_from_proto(descriptor: pb.PrimitiveDescriptor) -> Descriptor:
    match descriptor.WhichOneof("kind"):
        case "graph":
            return Graph.from_proto(descriptor.graph)
        case "kernel":
            return Kernel.from_proto(descriptor.kernel)
        case "model":
            return OnnxModel.from_proto(descriptor.model)
        case "late_op":
            return LateOp.from_proto(descriptor.late_op)
    return Op.from_proto(descriptor)
