import asyncio
import contextlib

import numpy as np
import pytest

import deviced
from deviced import Op, Spec
from support.work import Gate


@pytest.fixture(scope="module")
def address(lane):
    with deviced.local_server(host_devices=2, lane=lane) as address:
        yield address


@pytest.fixture
def cache(client):
    client.primitive_cache.clear()
    client.primitive_cache.set_capacity(1024, bytes=1 << 30)
    return client.primitive_cache


def negative(size):
    return Op("negative", Spec(size, "float32"))


def cached_sizes(cache):
    return [each.descriptor.operands[0].size for each in cache.entries()]


def test_a_miss_then_a_hit_for_any_client(address, cache, executor):
    assert executor.get_or_create_primitive(negative(3)).cache_status == "miss"
    with deviced.connect(address) as other:
        same, elsewhere = (other.get_or_create_executor(f"cpu:{each}") for each in "01")
        assert same.get_or_create_primitive(negative(3)).cache_status == "hit"
        assert elsewhere.get_or_create_primitive(negative(3)).cache_status == "miss"
    assert [(each.descriptor, each.hits) for each in cache.entries()] == [
        (negative(3), 1),
        (negative(3), 0),
    ]


async def test_racing_clients_build_once(address, cache):
    before = cache.stats()
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(deviced.aio.connect(address)) for _ in range(8)]
        executors = [await each.get_or_create_executor("cpu:0") for each in clients]
        found = await asyncio.gather(
            *(e.get_or_create_primitive(negative(4)) for e in executors * 4)
        )
    assert sorted(each.cache_status for each in found) == ["hit"] * 31 + ["miss"]
    after = cache.stats()
    assert (after.builds - before.builds, after.hits - before.hits) == (1, 31)


def test_every_op_goes_through_the_cache_and_scalars_are_no_keys(cache, executor, stream):
    x = np.arange(3, dtype=np.float32)
    for scale in (1.5, 0.0, -0.0):
        assert stream.download(stream.run("multiply", x, scale)).tobytes() == (x * scale).tobytes()
    (entry,) = cache.entries()
    assert (entry.descriptor, entry.hits) == (Op("multiply", x, float), 2)


def test_values_that_python_calls_equal_are_different_keys(cache, stream):
    for start in (0, 0.0, -0.0, 0):
        found = stream.download(stream.run("arange", start=start, stop=1))
        expected = np.arange(start, 1)
        assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())
    assert cache.stats().size == 3


def test_spellings_of_one_op_share_an_entry(cache, executor):
    x = Spec((2, 3), np.dtype(">f4"))
    for axis in (1, -1, (1,), [-1], np.int8(1)):
        executor.get_or_create_primitive(Op("sum", x, axis=axis))
    assert cache.stats().size == 1


def test_get_refreshes_has_does_not_and_neither_creates(cache, executor):
    cache.set_capacity(2)
    with pytest.raises(deviced.NotFound):
        executor.get_primitive(negative(1))
    assert not executor.has_primitive(negative(1))
    for size in (1, 2):
        executor.get_or_create_primitive(negative(size))
    assert executor.get_primitive(negative(1)).descriptor == negative(1)
    before = cache.stats()
    assert executor.has_primitive(negative(2))
    assert cache.stats() == before
    executor.get_or_create_primitive(negative(3))
    assert cached_sizes(cache) == [1, 3]


def test_halving_the_capacity_keeps_the_newest_half(cache, executor):
    for size in range(40):
        executor.get_or_create_primitive(negative(size))
    cache.set_capacity(20)
    assert (cache.get_capacity(), cached_sizes(cache)) == (20, list(range(20, 40)))


@pytest.mark.parametrize(
    "bad", [{"capacity": -1}, {"capacity": 5, "bytes": -1}, {"capacity": 2**70}]
)
def test_a_bad_capacity_changes_nothing(cache, bad):
    with pytest.raises(deviced.InvalidArgument):
        cache.set_capacity(**bad)
    assert cache.get_capacity() == 1024


def test_with_the_cache_off_every_use_builds_and_still_works(cache, executor, stream):
    cache.set_capacity(0)
    before = cache.stats().builds
    for _ in range(3):
        assert stream.download(stream.run("negative", [2])) == [-2]
    assert (cache.stats().builds - before, cache.stats().size) == (3, 0)


def test_held_and_queued_primitives_outlive_eviction(cache, executor, stream):
    held = executor.get_or_create_primitive(negative(1))
    gate = Gate(stream)
    queued = stream.run("add", gate.array, 1)
    executor.stats()
    cache.clear()
    builds = cache.stats().builds
    gate.open()
    assert stream.download(stream.run(held, queued)) == [-2]
    assert cache.stats().builds == builds
    assert not executor.has_primitive(held)


def test_many_shapes_stay_inside_the_byte_bound_and_list_in_pages(cache, stream):
    cache.set_capacity(100_000, bytes=10 << 20)
    sums = [stream.run("sum", stream.run("ones", shape=size)) for size in range(5000)]
    assert stream.download(stream.run("stack", sums[::50])).tolist() == list(range(0, 5000, 50))
    stats, entries = cache.stats(), cache.entries()
    assert 9 << 20 < stats.bytes <= 10 << 20
    assert 1000 < stats.size == len({each.digest for each in entries})
    assert stats.bytes == sum(each.size_bytes for each in entries)


def test_a_primitive_checks_its_operands_at_the_call(client, executor, stream):
    scale = executor.get_or_create_primitive(Op("multiply", Spec(2, "float32"), float))
    x = np.ones(2, np.float32)
    assert stream.download(stream.run(scale, x, 3)).tolist() == [3, 3]
    for operands in [(x,), (x, 1j), (x, x), (np.ones(3, np.float32), 1.0), (np.ones(2), 1.0)]:
        with pytest.raises(deviced.InvalidArgument, match="cannot take"):
            stream.run(scale, *operands)
    with pytest.raises(deviced.InvalidArgument, match="another executor"):
        client.get_or_create_executor("cpu:1").create_stream().run(scale, x, 1.0)
    floor = executor.get_or_create_primitive(Op("clip", x, min=0))
    assert stream.download(stream.run(floor, x, min=2)).tolist() == [2, 2]
    stream.sync()


def test_the_capacity_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("DEVICED_PRIMITIVE_CACHE_CAPACITY", "7")
    monkeypatch.setenv("DEVICED_PRIMITIVE_CACHE_BYTES", "1.5 MB")
    with deviced.local_server() as address, deviced.connect(address) as client:
        stats = client.primitive_cache.stats()
    assert (stats.capacity, stats.byte_capacity) == (7, 1_500_000)
