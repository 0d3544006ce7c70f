"""The fusion-analysis cache: by RPC, against a model, and under threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deviced
from deviced import Spec
from deviced.v1.device_pb2 import DeviceDescription
from deviced_server.fusion.analysis import Analysis
from deviced_server.fusion.analysis_cache import AnalysisCache
from deviced_server.fusion.cost import CostModel
from deviced_server.fusion.planner import plan
from deviced_server.fusion.simplify import simplify
from support.processes import wait_until
from support.random_graphs import random_function

SQUARE = Spec((64, 64), "float32")


def function(x, mask):
    negated = -x
    total = negated.sum(1)
    turned = x.T
    chosen = np.where(mask, turned, x)
    return total, chosen @ x


GRAPH = deviced.trace(function, SQUARE, Spec((64, 64), "bool"))
NEGATIVE, SUM, TRANSPOSE, WHERE, MATMUL = range(2, 7)


@pytest.fixture
def analyses(executor):
    return executor.fusion_analyses(GRAPH)


def sizes(analyses):
    stats = analyses.stats()
    return stats.instructions, stats.pairs


def test_analyses_of_instructions_and_pairs(analyses):
    alone, pair = analyses.get(GRAPH.instructions[NEGATIVE]), analyses.get(NEGATIVE, SUM)
    assert (alone.kind, alone.roots, alone.heroes) == ("loop", (NEGATIVE,), (NEGATIVE,))
    assert (alone.bytes_read, alone.bytes_written, alone.flops) == (16384, 16384, 4096)
    assert (pair.kind, pair.roots, pair.heroes) == ("reduction", (SUM,), (SUM,))
    assert (pair.bytes_read, pair.bytes_written, pair.flops) == (16384, 256, 8192)
    assert pair.predicted_seconds < alone.predicted_seconds + analyses.get(SUM).predicted_seconds

    tiled = analyses.get(TRANSPOSE, WHERE)
    assert (tiled.kind, tiled.roots, tiled.heroes) == ("transpose", (WHERE,), (TRANSPOSE,))
    assert (tiled.smallest_input_bits, tiled.smallest_output_bits, tiled.obstacle) == (8, 32, "")
    assert (analyses.get(MATMUL).kind, analyses.get(MATMUL).flops) == ("library", 2 * 64**3)
    assert analyses.get(WHERE, MATMUL).obstacle == "matmul runs in a library"


def test_any_two_instructions_can_be_asked_about(executor):
    def varied(x, n):
        values, indices = (x.var(0) * (n + 1)).reshape(8, 8).top_k(2)
        return values.ravel() + 1, indices, np.zeros_like(x)[:0]

    graph = deviced.trace(varied, SQUARE, int)
    analyses, count = executor.fusion_analyses(graph), len(graph.instructions)
    for first in range(count):
        assert analyses.get(first).instructions == (first,)
        assert all(first in analyses.get(first, second).instructions for second in range(count))
    with pytest.raises(deviced.InvalidArgument, match=f"no instruction {count}"):
        analyses.get(0, count)
    assert sizes(analyses) == (count, count**2)


def test_invalidating_drops_the_pairs_on_both_sides_and_nothing_else(analyses):
    for key in [
        (WHERE,),
        (MATMUL,),
        (TRANSPOSE, WHERE),
        (WHERE, MATMUL),
        (NEGATIVE, SUM),
        (WHERE,),
    ]:
        analyses.get(*key)
    assert (sizes(analyses), analyses.stats().hits) == ((2, 3), 1)
    analyses.invalidate(WHERE)
    analyses.invalidate(999)
    assert (sizes(analyses), analyses.stats().invalidations) == ((1, 1), 3)
    analyses.clear()
    assert (sizes(analyses), analyses.stats().misses) == ((0, 0), 5)


def test_each_handle_has_a_bounded_cache_of_its_own_which_ends_with_it(address, executor, analyses):
    before = executor.memory_in_use()
    with deviced.connect(address) as other:
        small = other.get_or_create_executor("cpu:0").fusion_analyses(GRAPH, capacity=2)
        for each in range(5):
            small.get(each)
        assert (small.stats().size, small.stats().evictions, analyses.stats().size) == (2, 3, 0)
        assert executor.memory_in_use() > before
    wait_until(lambda: executor.memory_in_use() == before)
    analyses.free()
    with pytest.raises(deviced.FailedPrecondition):
        analyses.get(0)


IDS = st.integers(0, 4)
KEYS = st.tuples(IDS) | st.tuples(IDS, IDS)


@given(st.integers(0, 6), st.lists(KEYS | KEYS | IDS | st.none(), max_size=60))
def test_the_cache_follows_a_plain_model(capacity, steps):
    cache, model = AnalysisCache(lambda *key: [key], capacity), {}
    for step in steps:
        if step is None:
            cache.clear()
            model = {}
        elif isinstance(step, int):
            cache.invalidate(step)
            model = {key: value for key, value in model.items() if step not in key}
        else:
            misses, found = cache.stats().misses, cache.get(*step)
            assert (found, cache.stats().misses - misses) == ([step], step not in model)
            assert found is model.pop(step, found)
            model = dict([*model.items(), (step, found)][::-1][:capacity][::-1])
        assert cache.stats().instructions + cache.stats().pairs == len(model)
        assert set(cache._keys_with) == {each for key in model for each in key}


class Slow:
    """Analyses that end only when told to."""

    def __init__(self):
        self.begun, self.may_end = [], threading.Event()

    def __call__(self, *key):
        self.begun.append(result := [len(self.begun)])
        self.may_end.wait()
        return result


def test_racing_callers_share_one_computation():
    cache = AnalysisCache(slow := Slow())
    with ThreadPoolExecutor(8) as threads:
        racing = [threads.submit(cache.get, 1, 2) for _ in range(8)]
        wait_until(lambda: slow.begun and all(each.running() for each in racing))
        slow.may_end.set()
    assert [each.result() for each in racing] == [[0]] * 8


@pytest.mark.parametrize("interrupt", [lambda x: x.invalidate(2), AnalysisCache.clear])
def test_what_was_begun_before_an_invalidation_is_not_kept(interrupt):
    cache = AnalysisCache(slow := Slow())
    with ThreadPoolExecutor(1) as thread:
        stale = thread.submit(cache.get, 1, 2)
        wait_until(lambda: slow.begun)
        interrupt(cache)
        slow.may_end.set()
    assert (stale.result(), cache.get(1, 2), cache.get(1, 2)) == ([0], [1], [1])


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_is_the_same_without_the_cache_and_has_no_stale_analysis(seed):
    device = DeviceDescription(
        core_count=4, vector_bytes=32, clock_hz=10**9, memory_bandwidth=10**10
    )
    model, (function, operands) = CostModel(device), random_function(seed, 600_000)
    graph = simplify(deviced.trace(function, *operands), model)

    def facts(kernel):
        return kernel.nodes, kernel.roots, kernel.sizes, kernel.bytes_read, round(kernel.flops)

    cached, uncached = (plan(graph, model, capacity).kernels for capacity in (1000, 0))
    afresh = [Analysis.of(list(each.roots), each.nodes) for each in cached]
    assert list(map(facts, cached)) == list(map(facts, uncached)) == list(map(facts, afresh))
