"""How a graph is fused: its plan, and a lease's own fusion-analysis cache."""

import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from deviced.common.errors import InvalidArgument
from deviced.common.graph import Graph, Instruction
from deviced.common.sizes import format_size
from deviced.objects.handle import Handle
from deviced.objects.mode import Mode, Remote, waits
from deviced.objects.records import record
from deviced.v1 import fusion_pb2 as pb

if TYPE_CHECKING:
    from deviced.objects.tenancy import Tenancy


@dataclass(frozen=True)
class FusionAnalysis:
    """What some instructions would be as one kernel. fusion.proto describes each field."""

    kind: str  # "loop", "reduction", "transpose" or "library"
    instructions: tuple[int, ...]
    roots: tuple[int, ...]
    heroes: tuple[int, ...]
    bytes_read: int
    bytes_written: int
    flops: float
    smallest_input_bits: int
    smallest_output_bits: int
    predicted_seconds: float
    obstacle: str


@dataclass(frozen=True)
class PlannedKernel(FusionAnalysis):
    after: tuple[int, ...]
    measured_seconds: float | None


@dataclass(frozen=True)
class FusionDecision:
    producer: int
    consumer: int
    fused: bool
    reason: str


@dataclass(frozen=True)
class FusionAnalysesStats:
    instructions: int
    pairs: int
    capacity: int
    hits: int
    misses: int
    invalidations: int
    evictions: int

    @property
    def size(self) -> int:
        return self.instructions + self.pairs


@dataclass(frozen=True)
class Explanation:
    """A graph's plan. Printing it gives a report."""

    graph: Graph = field(repr=False)
    kernels: tuple[PlannedKernel, ...]
    decisions: tuple[FusionDecision, ...] = field(repr=False)
    workspace_bytes: int
    planning_seconds: float
    analyses: FusionAnalysesStats

    @classmethod
    def from_proto(cls, graph: Graph, plan: pb.ExplainResponse) -> "Explanation":
        kernels = [
            PlannedKernel(
                **vars(_analysis(each.analysis)),
                after=tuple(each.after),
                measured_seconds=each.measured_seconds
                if each.HasField("measured_seconds")
                else None,
            )
            for each in plan.kernels
        ]
        decisions = tuple(record(FusionDecision, each) for each in plan.decisions)
        analyses = record(FusionAnalysesStats, plan.analyses)
        return record(
            cls, plan, graph=graph, kernels=tuple(kernels), decisions=decisions, analyses=analyses
        )

    def __str__(self) -> str:
        lines = [f"{self.graph.title}, with {format_size(self.workspace_bytes)} of workspace"]
        for index, kernel in enumerate(self.kernels):
            lines += ["", _heading(index, kernel), *(f"  {each}" for each in self._listing(kernel))]
        if self.decisions:
            lines.append("")
        for each in self.decisions:
            pair = (
                f"%{i} {self.graph.instructions[i].name}" for i in (each.producer, each.consumer)
            )
            lines.append(
                f"{'fused' if each.fused else 'apart'}  {' -> '.join(pair)}: {each.reason}"
            )
        return "\n".join(lines)

    def to_dot(self) -> str:
        """Returns the kernels and the flow of arrays between them, for Graphviz."""
        lines = ["digraph plan {", '  node [shape=box, fontname="monospace"];']
        for index, kernel in enumerate(self.kernels):
            label = "".join(
                f"{each}\\l" for each in (_heading(index, kernel), *self._listing(kernel))
            )
            style = "dashed" if kernel.kind == "library" else "solid"
            lines.append(f'  kernel{index} [label="{label}", style={style}];')
            lines += [f"  kernel{each} -> kernel{index};" for each in kernel.after]
        return "\n".join([*lines, "}"])

    def _listing(self, kernel: PlannedKernel) -> list[str]:
        return [str(self.graph.instructions[each]) for each in kernel.instructions]


class FusionAnalyses(Handle, Remote[Mode]):
    """A cache of one graph's analyses, on the server. An instruction is named by its id."""

    def __init__(self, tenancy: "Tenancy", handle: int, graph: Graph) -> None:
        super().__init__(tenancy, handle)
        self.graph = graph
        self._session = tenancy.session

    def __repr__(self) -> str:
        return f"<FusionAnalyses of {self.graph.title}>"

    @waits
    async def get(
        self, instruction: int | Instruction, consumer: int | Instruction | None = None
    ) -> FusionAnalysis:
        """Analyses an instruction alone, or as if it were fused into a consumer."""
        pair = {} if consumer is None else {"consumer": _id_of(consumer)}
        response = await self._ask("GetFusionAnalysis", instruction=_id_of(instruction), **pair)
        return _analysis(response.analysis)

    @waits
    async def invalidate(self, instruction: int | Instruction) -> None:
        """Drops the instruction's analysis, and that of every pair with it on either side."""
        await self._ask("InvalidateFusionAnalysis", instruction=_id_of(instruction))

    @waits
    async def clear(self) -> None:
        """Drops every analysis."""
        await self._ask("ClearFusionAnalyses")

    @waits
    async def stats(self) -> FusionAnalysesStats:
        """Returns the size and the counters."""
        return record(FusionAnalysesStats, (await self._ask("GetFusionAnalysesStats")).stats)

    def free(self) -> None:
        """Gives the cache up now."""
        self._release()

    async def _ask(self, method: str, **fields: int) -> Any:
        scope, handle = self._tenancy.scope(), self._live_handle()
        request = getattr(pb, f"{method}Request")(scope=scope, analyses=handle, **fields)
        return await self._tenancy.call(getattr(self._session.stubs.fusion, method), request)


def _id_of(instruction: int | Instruction) -> int:
    number = instruction.id if isinstance(instruction, Instruction) else operator.index(instruction)
    if not 0 <= number < 1 << 32:
        raise InvalidArgument(f"{number} is no instruction's id", "BAD_INSTRUCTION")
    return number


def _analysis(message: pb.FusionAnalysis) -> FusionAnalysis:
    kind = pb.EmitterKind.Name(message.kind).removeprefix("EMITTER_KIND_").lower()
    lists = {name: tuple(getattr(message, name)) for name in ("instructions", "roots", "heroes")}
    return record(FusionAnalysis, message, kind=kind, **lists)


def _heading(index: int, kernel: PlannedKernel) -> str:
    times = {"predicted": kernel.predicted_seconds, "measured": kernel.measured_seconds}
    return ", ".join(
        [
            f"kernel {index}: {kernel.kind}",
            f"reads {format_size(kernel.bytes_read)}",
            f"writes {format_size(kernel.bytes_written)}",
            *(f"{name} {1e3 * time:.3f} ms" for name, time in times.items() if time is not None),
        ]
    )
