"""What a group of nodes would be as one kernel: its loops, its reads and writes, and its work.

A kernel loops over some axes. Starting from a root, each node gets the index at which the kernel
needs it, or several. All reductions fold the same *inner* axes, once for each point of the *outer*
ones, and a root is written either at every point or at every outer point.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Self

from deviced.common.spec import Shape, Spec
from deviced.v1 import fusion_pb2 as pb
from deviced_server.fusion import indices, scalar_ops
from deviced_server.fusion.indices import Index
from deviced_server.fusion.nodes import Kind, Node, memory_of

# These keep a kernel quick to compile, and planning linear in the graph's size.
MAX_CODE_SIZE = 600
MAX_VALUES = 128
MAX_ARRAYS = 32
MAX_ROOTS = 8
# A sum of many matmuls must not wait for them all.
MAX_LARGE_RESULTS, LARGE_BYTES = 3, 1 << 20
# A transposition is worth tiling when both of its axes are this long.
MIN_TILE = 16
_LANES = 8


class Analysis:
    """It does not change once it has been returned."""

    def __init__(self, shape: Shape) -> None:
        self.nodes: frozenset[Node] = frozenset()
        self.roots: dict[Node, Index] = {}
        self.reads: dict[Node, tuple[Index, ...]] = {}
        self.sizes = shape
        self.inner: tuple[int, ...] = ()
        self.obstacle = ""
        self.widest = 1  # The bytes of the widest element that it computes.
        self.kind = pb.EMITTER_KIND_LIBRARY
        self.bytes_read = self.bytes_written = 0
        self.flops = self.work = 0.0
        self.accesses = 0  # The elements loaded and stored, each time counted.
        self._visited: set[tuple[Node, Index]] = set()
        self._costs: dict[int, float] = {}  # By the axes on which the values depend.
        self._code_size = 0

    @classmethod
    def of(cls, roots: Sequence[Node], nodes: frozenset[Node]) -> Self:
        """The first root's axes are the kernel's."""
        if not all(each.is_generated for each in nodes):
            return cls._of_calls(roots, nodes)
        self = cls(roots[0].spec.shape)
        self.nodes = nodes
        for root in roots:
            index = self._place(root) if self.roots else indices.identity(self.sizes)
            if index is None:
                return cls._of_calls(roots, nodes, "their results do not share one loop")
            self.roots[root] = index
            self._walk(nodes, [(root, index)])
        self._sum_up()
        return self

    def absorbing(self, producer: "Analysis") -> "Analysis":
        """Equals `of` for both groups with this one's roots, and walks only the producer."""
        (root,) = producer.roots
        merged = Analysis.__new__(Analysis)
        vars(merged).update(vars(self))
        merged.nodes = self.nodes | producer.nodes
        merged.reads, merged._costs = self.reads.copy(), self._costs.copy()
        merged._visited = self._visited.copy()
        merged._walk(producer.nodes, [(root, index) for index in merged.reads.pop(root)])
        merged._sum_up()
        return merged

    @property
    def outer_points(self) -> int:
        return math.prod(self.sizes) // math.prod(self.sizes[axis] for axis in self.inner)

    def operand_index(self, node: Node, index: Index) -> Index:
        """Returns the index at which a node at `index` needs its operands, before their views."""
        if node.kind is not Kind.REDUCE:
            return index
        folded = dict(zip(node.detail, self.inner, strict=True))
        return tuple((0, ((folded[a], 1),)) if a in folded else x for a, x in enumerate(index))

    def transposed_reads(self) -> Iterator[Node]:
        """Yields the arrays that a plain loop would read across their rows."""
        last = self._last_axis
        if self.inner or last is None or self.sizes[last] < MIN_TILE:
            return
        for node, read in self.reads.items():
            for index in read:
                strides = indices.flatten(index, node.spec.shape)[1]
                is_across = strides and strides[-1][0] == last and abs(strides[-1][1]) >= MIN_TILE
                if is_across and any(abs(n) == 1 and self.sizes[a] >= MIN_TILE for a, n in strides):
                    yield node

    @classmethod
    def _of_calls(cls, roots: Sequence[Node], nodes: frozenset[Node], obstacle: str = "") -> Self:
        """For a library call, and for nodes that cannot share a kernel."""
        self = cls(())
        self.nodes, self.roots = nodes, dict.fromkeys(roots, ())
        if len(nodes) > 1:
            calls = sorted(each.name for each in nodes if not each.is_generated)
            self.obstacle = obstacle or f"{calls[0]} runs in a library"
        read: dict[Node, int] = {}
        for node in nodes:
            self.flops += _library_flops(node)
            for ref in node.operands:
                if ref.node not in nodes:
                    self.reads[ref.node] = ()
                    read[ref.node] = read.get(ref.node, 0) + ref.size
        for node, count in read.items():
            if type(node.type) is Spec:
                self.bytes_read += min(count * node.type.dtype.itemsize, node.type.nbytes)
        written = [spec for root in roots for spec in results_of(root)]
        self.bytes_written = sum(each.nbytes for each in written)
        self.widest = max((each.dtype.itemsize for each in written), default=1)
        return self

    @property
    def _last_axis(self) -> int | None:
        if self.inner:
            return self.inner[-1]
        return next((a for a in range(len(self.sizes) - 1, -1, -1) if self.sizes[a] > 1), None)

    @property
    def _all_axes(self) -> int:
        return indices.axes_of(indices.identity(self.sizes))

    def _walk(self, members: Collection[Node], wanted: list[tuple[Node, Index]]) -> None:
        visited, costs, reads = self._visited, self._costs, self.reads
        while wanted and len(visited) <= MAX_VALUES:
            node, index = use = wanted.pop()
            if node not in members:
                is_in_code = node.is_immediate or node.kind is Kind.POSITIONS
                if not is_in_code and index not in (read := reads.get(node, ())):
                    reads[node] = (*read, index)
            elif use not in visited:
                visited.add(use)
                if node.kind is Kind.REDUCE and not self._admit(node, index):
                    continue
                index = self.operand_index(node, index)
                dtype, axes = node.operands[-1].dtype, indices.axes_of(index)
                costs[axes] = costs.get(axes, 0) + scalar_ops.cost(node.name, dtype)
                self._code_size += scalar_ops.code_size(node.name)
                self.widest = max(self.widest, dtype.itemsize, node.spec.dtype.itemsize)
                for operand, _, view, _ in node.operands:
                    wanted.append(
                        (operand, index if view is None else indices.compose(view, index))
                    )

    def _admit(self, reduction: Node, index: Index) -> bool:
        """The first reduction chooses the inner axes, and the others must agree."""
        folded = [reduction.operands[0].shape[axis] for axis in reduction.detail]
        spare = self._all_axes & ~indices.axes_of(index)
        inner = tuple(axis for axis in range(len(self.sizes)) if spare >> axis & 1)
        if not inner and not self.inner:
            inner = tuple(range(len(self.sizes), len(self.sizes) + len(folded)))
            self.sizes = (*self.sizes, *folded)
        if self.inner and sorted(self.inner) != list(inner):
            self.obstacle = "they reduce over different rows"
        elif [self.sizes[axis] for axis in inner] != folded:
            self.obstacle = "a reduction's rows are not those of the loop around it"
        else:
            self.inner = inner
        return not self.obstacle

    def _place(self, root: Node) -> Index | None:
        """Finds an index that visits each of a further root's elements once."""
        shape = root.spec.shape
        own = sorted(index for node, index in self._visited if node is root)
        alike = sorted(index for node, index in self._visited if node.spec.shape == shape)
        read = sorted(
            x for node, all_of in self.reads.items() if node.spec.shape == shape for x in all_of
        )
        levels = (self._all_axes, self._all_axes & ~indices.bits(self.inner))
        for index in (*own, *alike, *read):
            axes = [terms[0][0] for _, terms in index if terms]
            counters = (indices.counter(axis, self.sizes[axis]) for axis in axes)
            if (
                [self.sizes[axis] for axis in axes] == [size for size in shape if size > 1]
                and index == tuple(next(counters) if n > 1 else indices.ZERO for n in shape)
                and (len(set(axes)) == len(axes) if self.inner else axes == sorted(set(axes)))
                and indices.bits(axes) in levels
            ):
                return index
        return None

    def _sum_up(self) -> None:
        points, last, inner = math.prod(self.sizes), self._last_axis, indices.bits(self.inner)
        outer_points = self.outer_points

        def repeats(axes: int) -> int:
            """A value is hoisted out of the innermost loops on which it does not depend."""
            if not axes or last is None:
                return 1
            if axes >> last & 1:
                return points
            return outer_points if inner and not axes & inner else points // self.sizes[last]

        self.flops = sum(cost * repeats(axes) for axes, cost in self._costs.items())
        # A hoisted value is a scalar, which costs as much as a vector.
        self.work = sum(cost * min(_LANES * repeats(x), points) for x, cost in self._costs.items())
        self.bytes_read = self.bytes_written = self.accesses = 0
        for node, read in self.reads.items():
            count = sum([repeats(indices.axes_of(index)) for index in read])
            self.accesses += count
            self.bytes_read += min(count * node.spec.dtype.itemsize, node.spec.nbytes)
        for root in self.roots:
            self.accesses += root.spec.size
            self.bytes_written += root.spec.nbytes
        if self.inner:
            self.kind = pb.EMITTER_KIND_REDUCTION
        elif any(self.transposed_reads()):
            self.kind = pb.EMITTER_KIND_TRANSPOSE
        else:
            self.kind = pb.EMITTER_KIND_LOOP
        if self._code_size > MAX_CODE_SIZE or len(self._visited) > MAX_VALUES:
            self.obstacle = "the kernel would be too long"
        elif len(self.reads) > MAX_ARRAYS or len(self.roots) > MAX_ROOTS:
            self.obstacle = "the kernel would touch too many arrays"
        elif len(self.reads) > MAX_LARGE_RESULTS < sum(map(_is_large_result, self.reads)):
            self.obstacle = "the kernel would keep too many large results of libraries alive"


def results_of(node: Node) -> tuple[Spec, ...]:
    if node.kind is Kind.LIBRARY:
        return tuple(node.detail.outputs)
    return (node.type,) if type(node.type) is Spec else ()


def _is_large_result(node: Node) -> bool:
    return node.spec.nbytes >= LARGE_BYTES and memory_of(node).kind in (Kind.LIBRARY, Kind.PICK)


def _library_flops(node: Node) -> float:
    results = sum(each.size for each in results_of(node))
    if node.name == "matmul":
        return 2.0 * results * node.operands[0].shape[-1]
    return float(max([results, *(each.size for each in node.operands)]))
