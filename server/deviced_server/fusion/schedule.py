"""Gives each array of a plan its memory, and turns the kernels into steps."""

from typing import Any

from deviced.common.graph import PARAMETER, Graph
from deviced.common.ops import Op, Placement
from deviced.common.spec import Spec
from deviced.v1 import fusion_pb2 as pb
from deviced_server.fusion import indices
from deviced_server.fusion.analysis import results_of
from deviced_server.fusion.cost import CostModel
from deviced_server.fusion.lowering import LoopNest, lower
from deviced_server.fusion.nodes import GIVEN, Kind, Node, Ref, memory_of
from deviced_server.fusion.planner import FusionPlan
from deviced_server.fusion.program import Calculation, Call, Generated, Place, Program, Step, View
from deviced_server.fusion.workspace import Workspace

Buffer = tuple[Node, int]  # The node that makes it, and which of its results it is.


def schedule(graph: Graph, plan: FusionPlan, model: CostModel) -> tuple[Program, list[LoopNest]]:
    return _Scheduler(graph, plan, model).run()


def buffer_of(node: Node) -> Buffer:
    node = memory_of(node)
    return (node.operands[0].node, node.detail) if node.kind is Kind.PICK else (node, 0)


class _Scheduler:
    def __init__(self, graph: Graph, plan: FusionPlan, model: CostModel) -> None:
        self._graph, self._plan, self._model = graph, plan, model
        parameters = [each.id for each in graph.instructions if each.kind == PARAMETER]
        self._positions = {number: slot for slot, number in enumerate(parameters)}
        self._workspace_slot = len(parameters) + len(plan.results)
        self._workspace = Workspace()
        self._constants: list[Any] = []
        self._places: dict[Buffer, Place] = {}
        self._first_result: dict[Buffer, int] = {}
        for position, node in enumerate(plan.results):
            self._first_result.setdefault(buffer_of(node), position)
        self._last_use = {
            buffer_of(node): step
            for step, kernel in enumerate(plan.kernels)
            for node in kernel.reads
        }
        # A root that is written over one of its kernel's inputs is that input's heir.
        self._heirs: dict[Buffer, Buffer] = {}
        self._held_bytes = self._scratch_bytes = 0

    def run(self) -> tuple[Program, list[LoopNest]]:
        kernels = self._plan.kernels
        lowered = {n: lower(x) for n, x in enumerate(kernels) if x.kind != pb.EMITTER_KIND_LIBRARY}
        for step, (nest, arguments) in lowered.items():
            if not nest.crossing:  # Tiles may overlap.
                self._find_heirs(step, nest, arguments)
        nests: dict[LoopNest, int] = {}
        steps = []
        work: Generated | Call
        for step, kernel in enumerate(kernels):
            made = [(root, n) for root in kernel.roots for n in range(len(results_of(root)))]
            for buffer in made:
                self._allocate(buffer)
            if step in lowered:
                nest, arguments = lowered[step]
                places = tuple(map(self._place_of, arguments))
                work = Generated(
                    nests.setdefault(nest, len(nests)), places, self._model.threads(kernel)
                )
            else:
                work = self._call(next(iter(kernel.roots)))
            touched = dict.fromkeys([*map(buffer_of, kernel.reads), *made])
            dead = [each for each in touched if self._last_use.get(each, step) == step]
            steps.append(Step(work, tuple(slot for each in dead for slot in self._release(each))))
        results = list(map(buffer_of, self._plan.results))
        first = [self._first_result[each] for each in results]
        program = Program(
            operands=self._graph.operands,
            results=self._graph.outputs,
            made_by_library=frozenset(
                n for n, x in enumerate(results) if first[n] == n and self._is_fresh(x)
            ),
            repeats={position: each for position, each in enumerate(first) if each != position},
            prologue=tuple(map(self._calculation, self._plan.scalars)),
            constants=tuple(self._constants),
            steps=tuple(steps),
            workspace=Spec(self._workspace.nbytes, "uint8"),
            scratch_bytes=self._scratch_bytes,
            predicted_seconds=sum(map(self._model.seconds, kernels)),
        )
        return program, list(nests)

    def _find_heirs(self, step: int, nest: LoopNest, arguments: list[Node]) -> None:
        """A root may replace a dying input that is read only at the place being written."""
        reads: dict[Buffer, set[Any]] = {}
        for access in nest.loads.values():
            reads.setdefault(buffer_of(arguments[access.array]), set()).add(access[1:])
        for access, _ in nest.stores:
            root = arguments[access.array]
            for buffer, places in reads.items():
                if (
                    places == {access[1:]}
                    and self._last_use[buffer] == step
                    and self._is_ours(buffer)
                    and buffer not in self._heirs
                    and (_spec_of(buffer).size, _spec_of(buffer).nbytes)
                    == (root.spec.size, root.spec.nbytes)
                ):
                    self._heirs[buffer] = (root, 0)
                    break

    def _is_fresh(self, buffer: Buffer) -> bool:
        """Whether a library allocates it. An accelerator's always write where they are told."""
        node = buffer[0]
        if node.kind is not Kind.LIBRARY or self._model.is_accelerator:
            return False
        op: Op = node.detail
        return op.plan.placement is Placement.FRESH and any(each.nbytes for each in op.outputs)

    def _is_ours(self, buffer: Buffer) -> bool:
        is_given = buffer[0].kind in GIVEN
        return not is_given and not self._is_fresh(buffer) and buffer not in self._first_result

    def _allocate(self, buffer: Buffer) -> None:
        if buffer in self._places:
            return
        line = [buffer]
        while line[-1] in self._heirs:
            line.append(self._heirs[line[-1]])
        if line[-1] in self._first_result:
            place = Place(len(self._positions) + self._first_result[line[-1]])
        elif self._is_fresh(buffer):
            place = Place(self._new_slot(None))
            self._held_bytes += _spec_of(buffer).nbytes
        else:
            place = Place(self._workspace_slot, self._workspace.take(_spec_of(buffer).nbytes))
        self._places.update(dict.fromkeys(line, place))

    def _release(self, buffer: Buffer) -> tuple[int, ...]:
        """Returns the slots to empty."""
        if buffer in self._first_result or buffer in self._heirs:
            return ()
        if self._is_fresh(buffer):
            self._held_bytes -= _spec_of(buffer).nbytes
            return (self._places[buffer].slot,)
        if self._is_ours(buffer):
            self._workspace.give_back(self._places[buffer].offset, _spec_of(buffer).nbytes)
        return ()

    def _calculation(self, node: Node) -> Calculation:
        slots = tuple(self._place_of(each.node).slot for each in node.operands)
        return Calculation(node.name, node.type, slots, self._place_of(node).slot)

    def _call(self, node: Node) -> Call:
        op: Op = node.detail
        operands = tuple(map(self._view_of, node.operands))
        # A library may copy an operand that is not contiguous.
        copies = sum(x.spec.nbytes for x in operands if isinstance(x, View) and x.strides)
        held = self._held_bytes + op.plan.scratch_bytes + (copies if _may_copy(op) else 0)
        self._scratch_bytes = max(self._scratch_bytes, held)
        places = [self._places[node, n] for n in range(len(op.outputs))]
        if self._is_fresh((node, 0)):
            return Call(op, operands, tuple(each.slot for each in places))
        return Call(op, operands, tuple(map(View, places, op.outputs)))

    def _view_of(self, ref: Ref) -> View | int:
        slot, start = self._place_of(ref.node)
        if ref.is_number:
            return slot
        spec, size = Spec(ref.shape, ref.dtype), ref.dtype.itemsize
        strides = tuple(size * each for each in indices.strides_of(ref.place, spec.ndim))
        return View(
            Place(slot, start + size * ref.place[0]), spec, None if ref.is_contiguous else strides
        )

    def _place_of(self, node: Node) -> Place:
        owner, _ = buffer = buffer_of(node)
        if owner.kind is Kind.PARAMETER:
            return Place(self._positions[owner.detail])
        if buffer not in self._places:  # A constant, or a scalar.
            self._places[buffer] = Place(self._new_slot(owner.detail))
        return self._places[buffer]

    def _new_slot(self, value: Any) -> int:
        self._constants.append(value)
        return self._workspace_slot + len(self._constants)


def _spec_of(buffer: Buffer) -> Spec:
    return results_of(buffer[0])[buffer[1]]


def _may_copy(op: Op) -> bool:
    return op.name in ("take", "argmax", "argmin", "top_k")
