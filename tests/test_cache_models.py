"""The caches beside simple models, as builds end in any order or fail, and callers leave."""

import asyncio

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import deviced
from deviced.v1 import primitive_pb2 as pb
from deviced_server.core.executor_cache import ExecutorCache
from deviced_server.core.primitive_cache import Primitive, PrimitiveCache

picks = st.integers(0, 100)


class Racing(RuleBasedStateMachine):
    """Callers are tasks, and each build waits until a rule ends it."""

    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.builds = []  # (key, future, callers, whether others may join), in the order begun.
        self.begun = []

    def teardown(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.settle()
        self.loop.close()

    def settle(self):
        for _ in range(10):
            self.loop.run_until_complete(asyncio.sleep(0))

    async def slow_build(self):
        self.begun.append(self.loop.create_future())
        return await self.begun[-1]

    def call(self, key, coroutine, is_cached, merges=True):
        """Checks that the call hits, joins a build or starts one, as it should."""
        caller = self.loop.create_task(coroutine)
        self.settle()
        joined = [callers for k, _, callers, merged in self.builds if k == key and merged]
        if is_cached:
            assert caller.done()
        elif joined and merges:
            joined[0].append(caller)
        else:
            self.builds.append((key, self.begun.pop(), [caller], merges))
        assert not self.begun
        return caller

    def end_build(self, pick, outcome):
        key, future, callers, _ = self.builds.pop(pick % len(self.builds))
        assert not any(each.done() for each in callers)
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
        self.settle()
        return key, callers

    @precondition(lambda self: self.builds)
    @rule(pick=picks)
    def a_build_fails(self, pick):
        _, callers = self.end_build(pick, error := deviced.Unavailable("no luck"))
        assert all(each.exception() is error for each in callers)

    @precondition(lambda self: self.builds)
    @rule(pick=picks)
    def a_caller_leaves(self, pick):
        _, future, callers, merged = self.builds[pick % len(self.builds)]
        if callers and merged:
            callers.pop(pick % len(callers)).cancel()
            self.settle()
            assert not future.done()


class Executors(Racing):
    devices = st.sampled_from("abc")

    def __init__(self):
        super().__init__()
        self.cache, self.model = ExecutorCache(), {}

    @rule(device=devices)
    def get_or_create(self, device):
        opening = self.cache.get_or_create(device, self.slow_build)
        caller = self.call(device, opening, device in self.model)
        assert device not in self.model or caller.result() is self.model[device]

    @precondition(lambda self: self.builds)
    @rule(pick=picks)
    def a_build_succeeds(self, pick):
        device, callers = self.end_build(pick, executor := object())
        self.model[device] = executor
        assert all(each.result() is executor for each in callers)

    @rule(device=devices)
    def an_executor_dies(self, device):
        if self.model.pop(device, None):
            self.cache.forget(device)

    @invariant()
    def get_sees_only_finished_builds(self):
        for device in "abc":
            try:
                found = self.cache.get(device)
            except deviced.NotFound:
                found = None
            assert found is self.model.get(device)


class Builder:
    def __init__(self, number, build):
        self.id, self.build = (number, ""), lambda descriptor: build()


class Primitives(Racing):
    keys = st.tuples(st.sampled_from([1, 2]), st.sampled_from("abcd"))

    def __init__(self):
        super().__init__()
        self.capacity, self.byte_capacity = 3, 100
        self.cache = PrimitiveCache(self.capacity, self.byte_capacity)
        self.model = []  # (key, primitive), least recent first.
        self.built = self.evicted = 0

    def arguments(self, key):
        return Builder(key[0], self.slow_build), pb.PrimitiveDescriptor(op={"name": key[1]})

    def touch(self, key):
        self.model.sort(key=lambda entry: entry[0] == key)
        return dict(self.model).get(key)

    def evict(self):
        while len(self.model) > self.capacity or self.bytes() > self.byte_capacity:
            del self.model[0]
            self.evicted += 1

    def bytes(self):
        return sum(primitive.size_bytes for _, primitive in self.model)

    @rule(key=keys)
    def get_or_create(self, key):
        cached, building = self.touch(key), self.cache.get_or_create(*self.arguments(key))
        caller = self.call(key, building, cached is not None, merges=self.capacity > 0)
        assert cached is None or caller.result() == (cached, pb.CACHE_STATUS_HIT)

    @precondition(lambda self: self.builds)
    @rule(pick=picks, size=st.sampled_from([1, 30, 60, 200]))
    def a_build_succeeds(self, pick, size):
        primitive = Primitive(pb.Primitive(size_bytes=size), pin=None)
        key, callers = self.end_build(pick, primitive)
        assert all(each.result()[0] is primitive for each in callers)
        assert sum(each.result()[1] == pb.CACHE_STATUS_MISS for each in callers) <= 1
        self.built += 1
        if self.capacity and size <= self.byte_capacity and key not in dict(self.model):
            self.model.append((key, primitive))
            self.evict()
        if any(each.result()[1] == pb.CACHE_STATUS_HIT for each in callers):
            self.touch(key)

    @rule(key=keys)
    def find(self, key):
        assert self.cache.find(*self.arguments(key)) is self.touch(key)

    @rule(key=keys)
    def has(self, key):
        assert self.cache.has(*self.arguments(key)) == (key in dict(self.model))

    @rule(capacity=st.integers(0, 5), byte_capacity=st.sampled_from([0, 60, 100, 1000]))
    def resize(self, capacity, byte_capacity):
        self.capacity, self.byte_capacity = capacity, byte_capacity
        self.cache.set_capacity(capacity=capacity, byte_capacity=byte_capacity)
        self.evict()

    @rule()
    def an_executor_dies(self):
        self.cache.drop_executor(2)
        self.model = [entry for entry in self.model if entry[0][0] != 2]

    @invariant()
    def agrees_with_the_model(self):
        assert self.cache.of_identity("") == [primitive for _, primitive in self.model]
        stats = self.cache.stats()
        assert (stats.size, stats.bytes) == (len(self.model), self.bytes())
        assert (stats.builds, stats.evictions) == (self.built, self.evicted)


TestExecutorCache, TestPrimitiveCache = Executors.TestCase, Primitives.TestCase
TestExecutorCache.settings = settings(max_examples=40)
TestPrimitiveCache.settings = settings(max_examples=100, stateful_step_count=60)
