"""The built-in ops. Each is defined once, in the module of its family, for clients and devices."""

from deviced.common.ops import creation, elementwise, fourier, linalg, ordering, reductions, shaping
from deviced.common.ops.op import Op
from deviced.common.ops.table import OPS, Operand, Placement

FAMILIES = (elementwise, reductions, ordering, linalg, creation, shaping, fourier)

__all__ = ["FAMILIES", "OPS", "Op", "Operand", "Placement"]
