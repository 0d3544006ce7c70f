"""One run of a function on tracers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deviced.common import limits
from deviced.common.errors import FailedPrecondition, InvalidArgument
from deviced.common.graph import Builder, Graph
from deviced.common.ops import OPS, Op, Operand
from deviced.common.ops.op import describe_operand
from deviced.common.shared_memory import bytes_of
from deviced.common.spec import Spec
from deviced.common.values import NUMBERS, SCALAR_TYPES
from deviced.habits.base import OnDevice, as_array
from deviced.tracing import nests
from deviced.tracing.aliasing import Alias
from deviced.tracing.tracer import Tracer, tracer_for

_EMBEDDED_BYTES = 2 * limits.MIB
# A descriptor that is made anew at each call should be quick to send and to look up.
_EMBEDDED_BYTES_PER_CALL = 16 * limits.KIB


def trace(function: Callable[..., Any], /, *operands: Any, **fixed: Any) -> Graph:
    """Runs `function` on stand-ins for its operands, and returns what it did as a Graph.

    An operand is a Spec, an array, a Python number or its type, or a tuple, list or dict of
    operands. Only shapes and types count. Keyword arguments are passed on as they are.
    """
    return Recording(_EMBEDDED_BYTES).trace(function, operands, fixed)[0]


def trace_call(
    function: Callable[..., Any],
    operands: Sequence[Any],
    fixed: dict[str, Any],
    upload: Callable[[Any], Any],
) -> tuple[Graph, list[Any], Any]:
    """Also returns the operands as a flat list, and what the function returned."""
    return Recording(_EMBEDDED_BYTES_PER_CALL).trace(function, operands, fixed, upload)


class Recording:
    def __init__(self, embedded_bytes: int) -> None:
        self._builder = Builder()
        self._is_open = True
        self._room = embedded_bytes
        self._captured: list[Any] = []
        # What each array from outside held when it was last used, and its instruction.
        self._outside: dict[object, tuple[Any, int]] = {}

    def trace(
        self,
        function: Callable[..., Any],
        operands: Sequence[Any],
        fixed: dict[str, Any],
        upload: Callable[[Any], Any] | None = None,
    ) -> tuple[Graph, list[Any], Any]:
        if not callable(function):
            raise InvalidArgument(f"{function!r} is not a function", "BAD_TYPE")
        given: list[Any] = []
        of_operands = nests.flatten(tuple(operands), given, nests.is_one_operand)
        arguments = nests.rebuild(of_operands, map(self._parameter, given), operands)
        if upload:  # Now, as the function might change them.
            given = [upload(x) if isinstance(x, np.ndarray | list) else x for x in given]
        try:
            returned = function(*arguments, **fixed)
            leaves: list[Any] = []
            of_results = nests.flatten(returned, leaves, lambda _: False)
            if not leaves:
                raise InvalidArgument("the traced function returned no array", "BAD_GRAPH")
            results = list(map(self._result, leaves))
        finally:
            self._is_open = False
        layout = nests.pack(of_operands, of_results)
        return Graph(self._builder.instructions, results, layout, self._captured), given, returned

    def run(self, name: str, operands: Sequence[Any], attributes: dict[str, Any]) -> Any:
        builder = self._builder
        number = builder.op(name, list(map(self.id_of, operands)), attributes)
        op = builder.instructions[number].detail
        if len(op.outputs) > 1:
            picks = enumerate(op.outputs)
            return tuple(tracer_for(self, builder.pick(i, [number]), spec) for i, spec in picks)
        return Tracer(self, number, op.outputs[0], _alias_of_result(op, operands, attributes))

    def calculate(self, name: str, operands: Sequence[Any]) -> Tracer:
        number = self._builder.arithmetic(name, list(map(self.id_of, operands)))
        return tracer_for(self, number, self._builder.instructions[number].type)

    def id_of(self, value: Any) -> int:
        if not self._is_open or (isinstance(value, Tracer) and value._recording is not self):
            raise FailedPrecondition("a traced value was kept beyond its own trace", "CLOSED")
        if isinstance(value, Tracer):
            value._check_fresh()
            return value._id
        if type(value) in SCALAR_TYPES:
            return self._builder.literal(value)
        if isinstance(value, OnDevice):
            if id(value) not in self._outside:
                self._outside[id(value)] = value, self._capture(value)
            return self._outside[id(value)][1]
        return self._constant(as_array(value))

    def _parameter(self, operand: Any) -> Tracer:
        if isinstance(operand, Tracer):
            raise InvalidArgument("inside a traced function, call another directly", "BAD_TYPE")
        if isinstance(operand, OnDevice):
            kind: Operand = operand._spec
        elif isinstance(operand, (*NUMBERS, list, type, Spec)) or hasattr(operand, "dtype"):
            kind = describe_operand(as_array(operand) if isinstance(operand, list) else operand)
        else:
            message = f"a {type(operand).__name__} is no operand; pass it by keyword"
            raise InvalidArgument(message, "BAD_TYPE")
        return tracer_for(
            self, self._builder.parameter(kind), kind, isinstance(operand, np.generic)
        )

    def _result(self, value: Any) -> int:
        if not isinstance(value, OnDevice | np.ndarray | np.generic | int | float | complex):
            message = f"a traced function returns arrays, and not {type(value).__name__}"
            raise InvalidArgument(message, "BAD_GRAPH")
        return self.id_of(value if type(value) is Tracer else as_array(value))

    def _constant(self, array: NDArray[Any]) -> int:
        """Keeps a copy, since the function may yet change the array and use it again."""
        spec = Spec(array.shape, array.dtype)
        snapshot = np.array(array, spec.dtype, order="C")
        # A large one is known by its address, and is kept so that no other comes to have that.
        is_small = spec.nbytes <= _EMBEDDED_BYTES_PER_CALL
        key = spec, snapshot.tobytes() if is_small else (array.ctypes.data, array.strides)
        if key in self._outside:
            (earlier, _), number = self._outside[key]
            if is_small or np.array_equal(bytes_of(earlier), bytes_of(snapshot)):
                return number
        if spec.size <= 1 or spec.nbytes <= self._room:
            self._room -= spec.nbytes
            number = self._builder.constant(snapshot)
        else:
            number = self._capture(snapshot)
        self._outside[key] = (snapshot, array), number
        return number

    def _capture(self, array: Any) -> int:
        self._captured.append(array)
        return self._builder.parameter(Spec(array.shape, array.dtype))


def _alias_of_result(op: Op, operands: Sequence[Any], attributes: dict[str, Any]) -> Alias | None:
    """Returns None where NumPy would give a scalar."""
    definition, has_axes = OPS[op.name], bool(op.outputs[0].shape)
    if operands and type(base := operands[0]) is Tracer and base._alias is not None:
        # An index that leaves no axes gives a scalar, unless it holds `...`.
        if definition.is_view_in_numpy and (has_axes or ... in attributes.get("key", (...,))):
            return base._alias.view(base.shape, op.plan.attributes.get("key"))
        if op.name == "astype":
            return Alias([])
    return Alias([]) if has_axes or definition.is_array_in_numpy else None
