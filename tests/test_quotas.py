"""Only the offender is refused, with the figures, and nobody can keep the device to itself."""

import asyncio

import numpy as np
import psutil
import pytest

import deviced
from support.models import COUNTING, dense, load
from support.processes import until, wait_until
from support.work import Gate, occupy

MIB = 1 << 20


def assert_over(attempt, quota, limit):
    with pytest.raises(
        deviced.ResourceExhausted, match=f"alice would have .* is {limit:,}"
    ) as raised:
        attempt()
    assert (raised.value.reason, raised.value.metadata["limit"]) == ("OVER_QUOTA", str(limit))
    assert raised.value.metadata["quota"].startswith(quota)


def fill(executor, mebibytes):
    with executor.create_stream() as stream:
        return stream.run("ones", shape=mebibytes * MIB, dtype="uint8")


def test_memory_counts_over_leases_containers_and_models(team):
    first, second = team.executor_of("alice", memory_bytes=20 * MIB), team.executor_of("alice")
    first.container().put("kept", fill(first, 8))
    held = fill(second, 8)
    model = deviced.OnnxModel(dense(0, 1024, 2048).SerializeToString())
    for attempt in (
        lambda: fill(first, 8),
        lambda: np.asarray(first.create_stream().upload(np.ones(MIB))),
        lambda: second.get_or_create_primitive(model),
    ):
        assert_over(attempt, "memory_bytes", 20 * MIB)
    assert fill(team.executor_of("bob"), 100).nbytes == 100 * MIB
    held.free()
    second.stats()
    assert fill(first, 8).nbytes == 8 * MIB
    team.operator.tokens.set_quotas("alice", memory_bytes=64 * MIB)
    assert fill(first, 50).nbytes == 50 * MIB


def test_by_default_all_but_admins_get_half_of_a_device(team):
    assert_over(lambda: fill(team.executor_of("alice"), 129), "memory_bytes", 128 * MIB)
    assert fill(team.operator.get_or_create_executor("cpu:0"), 250).nbytes == 250 * MIB


def test_streams(team):
    first, second = team.executor_of("alice", streams=3), team.executor_of("alice")
    streams = [first.create_stream(), first.create_stream(), second.create_stream()]
    for each in streams:
        each.sync()
    assert_over(second.create_stream().sync, "streams", 3)
    assert_over(streams[0].create_sub_stream, "streams", 3)
    team.executor_of("bob").create_stream().sync()
    streams.pop().close()
    second.stats()
    first.create_stream().sync()


def test_queued_work(team):
    executor = team.executor_of("alice", queued_bytes=100 << 10)
    gate = Gate(held := executor.create_stream())
    for _ in range(200):
        held.run("add", gate.array, 1)
    executor.stats()
    assert_over(lambda: fill(executor, 1), "queued_bytes", 100 << 10)
    assert fill(team.executor_of("bob"), 1).nbytes == MIB
    held.cancel()
    wait_until(lambda: executor.stats().queued_commands == 0)
    assert fill(executor, 1).nbytes == MIB


def test_leases_and_their_time(team):
    team.member("alice", leases=2, lease_seconds=30)
    token = team.tokens["alice"]
    assert_over(
        lambda: deviced.connect(team.tcp_address, token=token, lease_timeout=31),
        "lease_seconds",
        30,
    )
    second = team.member("alice")
    assert_over(lambda: team.member("alice"), "leases", 2)
    second.close()
    assert team.member("alice").identity().name == "alice"


async def test_builds_take_turns_and_a_flood_of_them_is_refused(team):
    team.member("alice", builds=1)
    async with deviced.aio.connect(team.tcp_address, token=team.tokens["alice"]) as client:
        executor = await client.get_or_create_executor("cpu:0")
        (process := psutil.Process(executor.pid)).suspend()
        ops = (deviced.Op("zeros", shape=n) for n in range(260))
        builds = [asyncio.create_task(executor.get_or_create_primitive(each)) for each in ops]
        await until(lambda: sum(each.done() for each in builds) == 3)
        refused = [each.exception() for each in builds if each.done()]
        process.resume()
        outcomes = await asyncio.gather(*builds, return_exceptions=True)
    assert all("its quota is 257" in str(each) for each in refused)
    assert sum(isinstance(each, deviced.Primitive) for each in outcomes) == 257


def test_held_primitives_count_and_cached_ones_make_way(team):
    executor = team.executor_of("alice", primitive_bytes=MIB)

    def build(number):
        return executor.get_or_create_primitive(deviced.trace(lambda x: x * number, np.ones(3)))

    for number in range(20):
        build(number)
        executor.stats()  # Its free has arrived.
    assert_over(lambda: [build(each) for each in range(20)], "primitive_bytes", MIB)


def test_an_identity_that_fills_every_thread_holds_up_no_other(team):
    hog = team.executor_of("alice")
    for _ in range(hog.device.description.core_count + 1):
        occupy(
            hog.create_stream(priority="highest"),
            size=2000 // hog.device.description.core_count + 700,
        )
    stream = team.executor_of("bob").create_stream(priority="lowest")
    wait_until(lambda: hog.stats().queued_commands <= hog.device.description.core_count + 1)
    assert stream.download(stream.run("sum", np.ones(MIB))) == MIB
    assert hog.stats().queued_commands >= 3


@pytest.mark.parametrize(("other", "priority"), [("alice", "default"), ("bob", "highest")])
def test_many_streams_or_a_high_priority_gain_no_more_of_the_device(team, other, priority):
    """It compares shares while both have plenty queued, so the machine's speed does not matter."""

    def queue(executor, streams, ops, priority):
        x = executor.create_stream().upload(np.random.default_rng(0).random(MIB // 4))
        for stream in [executor.create_stream(priority=priority) for _ in range(streams)]:
            for _ in range(ops):
                stream.run("sort", x)

    modest = team.member("alice")
    greedy = team.member(other)
    queue(greedy.get_or_create_executor("cpu:0"), 12, 300, priority)
    queue(
        modest.get_or_create_executor("cpu:0"),
        modest.lookup_device("cpu:0").description.core_count,
        2000,
        "default",
    )

    def busy():
        return np.array(
            [x.busy_seconds for x in team.operator.list_clients() if x.id in (modest.id, greedy.id)]
        )

    before = busy()
    wait_until(lambda: (busy() - before).sum() > 2)
    assert 0.6 < np.divide(*(busy() - before)) < 1.6


def test_a_long_product_with_a_small_result_holds_up_no_other(team):
    hog, stream = (
        team.operator.get_or_create_executor("cpu:0"),
        team.executor_of("bob").create_stream(),
    )
    with hog.create_stream() as own:
        x = own.run("ones", shape=(2_000_000, 22), dtype="float16")
        transposed = own.run("permute_dims", x)
    (own := hog.create_stream()).run("matmul", transposed, x)
    for _ in range(20):
        assert np.asarray(stream.run("add", np.ones(1), 1)) == 2
        assert hog.stats().queued_commands == 1


def test_work_past_its_own_quota_does_not_wait_for_another_s(team):
    bob, alice = team.executor_of("bob"), team.executor_of("alice", memory_bytes=20 * MIB)
    y = bob.create_stream().run(load(bob, COUNTING), turns=2**62, go=True, x=0.0)["y"]
    held = fill(alice, 15)
    assert_over(lambda: fill(alice, 15), "memory_bytes", 20 * MIB)
    with pytest.raises(deviced.DeadlineExceeded):
        y.spec(timeout=0)
    held.free()
