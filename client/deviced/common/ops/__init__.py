"""The built-in ops. Each is defined once, in the module of its family, for clients and devices."""

# Importing a family enters its ops in the table.
from deviced.common.ops import (  # noqa: F401
    creation,
    elementwise,
    fourier,
    linalg,
    ordering,
    reductions,
    shaping,
)
from deviced.common.ops.op import Op
from deviced.common.ops.table import OPS, Operand, Placement

__all__ = ["OPS", "Op", "Operand", "Placement"]
