"""Priority fusion: decides which nodes share a kernel.

First each producer is copied into all of its consumers, the one that saves most time first. Then
those whose results must be kept join a later kernel over the same loop, as further roots.
"""

import bisect
import heapq
import math
from dataclasses import dataclass

from deviced.common import limits
from deviced.v1.fusion_pb2 import FusionAnalysesStats
from deviced_server.fusion.analysis import Analysis
from deviced_server.fusion.analysis_cache import AnalysisCache
from deviced_server.fusion.cost import CostModel
from deviced_server.fusion.nodes import Kind, Node
from deviced_server.fusion.simplify import Simplified

_MAX_COPIES = 16
_MAX_SIBLINGS_TRIED = 3


@dataclass(frozen=True)
class FusionPlan:
    kernels: list[Analysis]  # In the order in which they run.
    scalars: list[Node]
    results: list[Node]
    verdicts: dict[Node, str]  # Why each generated node was, or was not, fused into its users.
    analyses: FusionAnalysesStats


def plan(
    graph: Simplified, model: CostModel, capacity: int = limits.MAX_FUSION_ANALYSES
) -> FusionPlan:
    """`capacity` is that of the run's own analysis cache."""
    return _Planner(graph, model, capacity).run()


@dataclass
class _Group:
    roots: tuple[Node, ...]  # The group has the id of the first, which comes last in the graph.
    nodes: frozenset[Node]


class _Planner:
    def __init__(self, graph: Simplified, model: CostModel, capacity: int) -> None:
        self._graph = graph
        self._model = model
        self._cache = AnalysisCache(self._analyse, capacity)
        self._groups = {n.id: _Group((n,), frozenset([n])) for n in graph.nodes if n.is_generated}
        self._users: dict[Node, set[int]] = {node: set() for node in graph.nodes}
        # Why a node's result must be in memory, whatever becomes of its users.
        self._kept = dict.fromkeys(graph.results, "it is a result of the graph")
        for node in graph.nodes:
            for operand in node.operands:
                self._users[operand.node].add(node.id)
                if node.kind is Kind.FLAT:
                    self._kept[operand.node] = "a reshape merges its axes"
                elif not node.is_generated:
                    self._kept[operand.node] = f"{node.name} runs in a library, and reads it"
        self._verdicts = dict(self._kept)
        self._queue: list[tuple[float, int]] = []
        self._priorities: dict[int, float] = {}
        self._stale: set[int] = set()
        self._is_adding_roots = False

    def run(self) -> FusionPlan:
        for number in self._groups:
            self._prioritise(number)
        while self._queue:
            loss, negated = heapq.heappop(self._queue)
            if self._priorities.get(number := -negated) != -loss:
                continue  # It has been queued again since.
            if number in self._stale:
                self._prioritise(number)
            else:
                self._fuse(number, self._priorities.pop(number))
        self._add_roots()
        kernels = [
            self._cache.get(node.id)[0]
            if node.is_generated
            else Analysis.of([node], frozenset([node]))
            for node in self._graph.nodes
            if node.id in self._groups or node.kind is Kind.LIBRARY
        ]
        scalars = [node for node in self._graph.nodes if node.kind is Kind.SCALAR]
        return FusionPlan(
            kernels, scalars, self._graph.results, self._verdicts, self._cache.stats()
        )

    def _analyse(self, first: int, consumer: int | None = None) -> tuple[Analysis, float]:
        """Returns the analysis and its predicted time."""
        group = self._groups[first]
        if consumer is None:
            analysis = Analysis.of(group.roots, group.nodes)
        elif self._is_adding_roots:
            joint = self._joined(first, consumer)
            analysis = Analysis.of(joint.roots, joint.nodes)
        else:
            analysis = self._cache.get(consumer)[0].absorbing(self._cache.get(first)[0])
        return analysis, math.inf if analysis.obstacle else self._model.seconds(analysis)

    def _saving(self, producer: int, consumers: list[int]) -> tuple[float, str]:
        """Returns the time that fusing saves, and if it cannot be done or saves none, why."""
        saving = self._cache.get(producer)[1]
        for consumer in consumers:
            fused, seconds = self._cache.get(producer, consumer)
            if fused.obstacle:
                return -math.inf, fused.obstacle
            saving += self._cache.get(consumer)[1] - seconds
        if saving < 0:
            loss = f"{-1e6 * saving:,.0f} µs"
            return saving, f"computing it again for each use would cost {loss} more"
        return saving, ""

    # Copying producers into their consumers

    def _prioritise(self, producer: int) -> None:
        (root,) = self._groups[producer].roots
        self._priorities.pop(producer, None)
        self._stale.discard(producer)
        if root in self._kept:
            return
        if len(self._users[root]) > _MAX_COPIES:
            self._verdicts[root] = f"it has more than {_MAX_COPIES} users"
            return
        saving, self._verdicts[root] = self._saving(producer, sorted(self._users[root]))
        if saving >= 0:
            # Rounded, so that equal savings tie. Then the later node wins, and a chain's kernels
            # grow from its end, one node at a time.
            self._priorities[producer] = saving = float(f"{saving:.2e}")
            heapq.heappush(self._queue, (-saving, -producer))

    def _fuse(self, producer: int, saving: float) -> None:
        group = self._groups[producer]
        (root,) = group.roots
        consumers = self._users.pop(root)
        self._verdicts[root] = f"it saves {1e6 * saving:,.0f} µs"
        for operand in self._cache.get(producer)[0].reads:
            self._users[operand].discard(producer)
            self._users[operand] |= consumers
        for consumer in consumers:
            self._groups[consumer].nodes |= group.nodes
            self._cache.fuse(producer, consumer)
        del self._groups[producer]
        self._cache.invalidate(producer)
        changed = set(consumers)
        for consumer in consumers:
            changed.update(x.id for x in self._cache.get(consumer)[0].reads if x.is_generated)
        # One that is queued may change again before its turn, so it is weighed only then.
        self._stale |= changed
        for number in changed:
            if number not in self._priorities:
                self._prioritise(number)

    # Giving kernels several roots

    def _add_roots(self) -> None:
        """A group only moves later, and never past a user, so the order stays valid."""
        readers = {node: sorted(users) for node, users in self._users.items()}
        self._is_adding_roots = True
        self._cache.clear()  # A pair now keeps its producer's result.
        for number in list(self._groups):
            group = self._groups[number]
            users = (each for root in group.roots for each in self._users[root] if each > number)
            first_user = min(users, default=math.inf)
            siblings = set()
            for operand in self._cache.get(number)[0].reads:
                start = bisect.bisect(readers[operand], number)
                siblings.update(readers[operand][start : start + _MAX_SIBLINGS_TRIED])
            earlier = sorted(each for each in siblings if each < first_user)[:_MAX_SIBLINGS_TRIED]
            for target in (*earlier, first_user):
                if target in self._groups and self._saving(number, [int(target)])[0] > 0:
                    self._join(number, int(target))
                    break

    def _joined(self, earlier: int, later: int) -> _Group:
        """A root that only this kernel reads need not be written any more."""
        first, second = self._groups[earlier], self._groups[later]
        roots = [
            root
            for root in first.roots
            if root in self._kept or any(x > earlier and x != later for x in self._users[root])
        ]
        return _Group((*second.roots, *roots), first.nodes | second.nodes)

    def _join(self, earlier: int, later: int) -> None:
        self._groups[later] = joint = self._joined(earlier, later)
        for root in set(self._groups[earlier].roots) - set(joint.roots):
            self._verdicts[root] = "its users share one kernel"
        self._cache.fuse(earlier, later)
        del self._groups[earlier]
        self._cache.invalidate(earlier)
