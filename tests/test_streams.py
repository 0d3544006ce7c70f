import asyncio
import threading
from itertools import pairwise

import grpc
import numpy as np
import psutil
import pytest

import deviced
from support.processes import until, wait_until
from support.raw import declare, upload
from support.work import LARGE, Gate, fail, occupy


async def test_getters(aio_executor):
    stream = aio_executor.create_stream()
    assert (stream.name, stream.priority, stream.parent) == ("", "default", aio_executor)
    assert (stream.ok(), stream.error, stream.platform_handle) == (True, None, None)
    assert stream.cuda_compute_capability.major == 0
    assert stream.rocm_compute_capability == "gfx000"
    named = aio_executor.create_stream(name="first", priority=-3)
    named.name = "naïve\n"
    assert (named.name, named.priority) == ("naïve\n", -3)
    assert (await named.create_sub_stream()).name == "Sub-stream of naïve\n"


@pytest.mark.parametrize("priority", ["urgent", 2**31, 1.5, None])
def test_a_bad_priority_is_refused(executor, priority):
    with pytest.raises(deviced.InvalidArgument, match="'lowest', 'default', 'highest'"):
        executor.create_stream(priority=priority)


async def test_work_runs_in_order_and_starts_without_a_sync(aio_executor):
    stream = aio_executor.create_stream()
    events = []
    for size in (LARGE, 1, LARGE, 1):
        stream.run("ones", shape=size)
        events.append(stream.record())
    await until(events[-1].is_done)
    assert all([await b.elapsed_since(a) > 0 for a, b in pairwise(events)])
    assert await events[0].elapsed_since(events[-1]) < 0


async def test_sync_waits_for_earlier_work_only(aio_executor):
    stream = aio_executor.create_stream()
    earlier = Gate(stream)
    syncing = asyncio.create_task(stream.sync())
    with pytest.raises(TimeoutError):
        await stream.sync(timeout=0.05)
    Gate(stream)
    assert not syncing.done()
    await earlier.open()
    await syncing
    assert stream.ok()


async def test_a_reader_waits_for_its_inputs_producer(aio_executor):
    producer, consumer = aio_executor.create_stream(), aio_executor.create_stream()
    gate = Gate(producer)
    result = consumer.run("add", producer.run("multiply", gate.array, 5), 1)
    done = consumer.record()
    assert not await done.is_done()
    await gate.open()
    assert await consumer.download(result) == [6]


@pytest.mark.parametrize("on", ["event", "stream"])
async def test_wait_holds_later_work_for_the_others_present_work(aio_executor, on):
    first, second = aio_executor.create_stream(), aio_executor.create_stream()
    gate = Gate(first)
    second.wait(first.record() if on == "event" else first)
    Gate(first)
    passed = second.record()
    assert not await passed.is_done()
    await gate.open()
    await passed.sync()


def test_wait_refuses_itself_and_other_executors(client, stream):
    with pytest.raises(deviced.InvalidArgument, match="itself"):
        stream.wait(stream)
    with pytest.raises(deviced.InvalidArgument, match="another executor"):
        stream.wait(client.get_or_create_executor("cpu:1").create_stream())
    stream.sync()


async def test_a_failure_sticks_keeps_its_first_cause_and_skips_later_work(aio_executor):
    stream = aio_executor.create_stream()
    earlier, reached = stream.run("add", [1], 1), stream.record()
    fail(stream, 7)
    fail(stream, 8)
    later, missed = stream.run("add", earlier, 1), stream.record()
    for wait in (stream.sync, stream.sync, missed.sync, lambda: stream.download(later)):
        with pytest.raises(deviced.InvalidArgument, match="index 7 is out of bounds"):
            await wait()
    assert not stream.ok()
    assert stream.error.reason == "INDEX_OUT_OF_BOUNDS"
    assert await missed.is_done()
    await reached.sync()
    assert await stream.download(earlier) == [2]


async def test_a_failure_is_reported_without_a_sync_and_outlasts_closing(aio_executor):
    stream = aio_executor.create_stream()
    fail(stream)
    await until(lambda: not stream.ok())
    stream.close()
    assert isinstance(stream.error, deviced.InvalidArgument)


async def test_a_failure_passes_to_waiters_and_readers_only(aio_executor):
    broken, waiter, reader, bystander = (aio_executor.create_stream() for _ in range(4))
    good = broken.upload([1])
    gate = Gate(broken)
    reader.run("add", fail(broken), 1)
    waiter.wait(broken)
    fine = bystander.run("add", good, 1)
    await gate.open()
    for stream in (waiter, reader):
        with pytest.raises(deviced.InvalidArgument, match="index 7"):
            await stream.sync()
    assert await bystander.download(fine) == [2]


async def test_cancel_skips_queued_work_and_wakes_waiters(aio_executor):
    stream, waiter = aio_executor.create_stream(), aio_executor.create_stream()
    earlier = stream.upload([1])
    Gate(stream)
    skipped = stream.run("add", earlier, 1)
    waiter.wait(stream)
    stream.cancel()
    assert isinstance(stream.error, deviced.Cancelled)
    for wait in (stream.sync(), waiter.sync(), stream.download(skipped)):
        with pytest.raises(deviced.Cancelled):
            await wait
    assert await stream.download(earlier) == [1]


def test_a_closed_stream_finishes_its_work_and_takes_no_more(executor, stream):
    gate = Gate(stream)
    result = stream.run("add", gate.array, 1)
    stream.close()
    stream.close()
    with pytest.raises(deviced.FailedPrecondition, match="stream has been closed"):
        stream.run("add", result, 1)
    gate.open()
    assert np.asarray(result) == [2]


def test_a_with_block_syncs_unless_it_raises(executor):
    with (
        pytest.raises(deviced.InvalidArgument, match="index 7"),
        executor.create_stream() as stream,
    ):
        fail(stream)
    with pytest.raises(KeyError), executor.create_stream() as stream:  # noqa: PT012
        Gate(stream)
        raise KeyError
    assert "closed" in repr(stream)


@pytest.mark.parametrize("size", [0, 3, 700_001])
@pytest.mark.parametrize("target", ["cpu:0", "cpu:1"])
async def test_copies_between_executors(aio_client, aio_executor, target, size):
    source = aio_executor.create_stream()
    there = (await aio_client.get_or_create_executor(target)).create_stream()
    gate = Gate(source)
    values = np.arange(size, dtype=np.float32)
    copied = there.copy_from(source.run("add", values, gate.array))  # The source is dropped here.
    await gate.open()
    np.testing.assert_array_equal(await there.download(there.run("negative", copied)), -values - 1)


def test_a_copy_of_a_failed_array_fails_its_stream(client, stream):
    there = client.get_or_create_executor("cpu:1").create_stream()
    there.copy_from(fail(stream))
    with pytest.raises(deviced.InvalidArgument, match="index 7"):
        there.sync()


def test_a_long_op_holds_up_no_other_stream(own_address):
    with deviced.connect(own_address) as client:
        executor = client.get_or_create_executor("cpu:0")
        slow, quick = executor.create_stream(), executor.create_stream()
        occupy(slow)
        wait_until(lambda: executor.memory_in_use() == 2 * 8 * 2500**2)  # The matmul has begun.
        assert quick.download(quick.run("sum", quick.run("ones", shape=LARGE))) == LARGE
        assert not slow.record().is_done()


def test_priority_decides_who_goes_next(executor):
    starter = executor.create_stream()
    x = starter.run("ones", shape=LARGE)
    gate = Gate(starter)
    threads = max(executor.device.description.core_count, 2)
    ends = {}
    for priority in ("lowest", 5, "default", -5, "highest"):
        for _ in range(threads):  # Each priority can take every thread.
            stream = executor.create_stream(priority=priority)
            stream.wait(starter)
            for _ in range(50):
                stream.run("exp", x)
            ends.setdefault(priority, []).append(stream.record())
    start = starter.record()
    executor.stats()
    gate.open()
    first_end = {p: min(each.elapsed_since(start) for each in events) for p, events in ends.items()}
    assert sorted(first_end, key=first_end.get) == ["highest", -5, "default", 5, "lowest"]


def test_a_chain_of_3000_streams_takes_no_more_threads(executor):
    process = psutil.Process(executor.pid)
    threads = process.num_threads()
    streams = [executor.create_stream() for _ in range(3000)]
    gate = Gate(streams[0])
    total = streams[0].run("broadcast_to", gate.array, shape=LARGE // 2)
    for stream in streams:
        total = stream.run("add", total, 1)
    assert executor.stats().queued_commands > 3000
    assert process.num_threads() == threads
    gate.open()
    assert (np.asarray(total) == 3001).all()


def test_a_fast_client_is_slowed_and_its_other_streams_are_not(executor, stream):
    gate, queued = Gate(stream), [0]

    def flood():
        for queued[0] in range(20_000):
            stream.run("add", gate.array, 1)

    thread = threading.Thread(target=flood)
    thread.start()
    wait_until(lambda: executor.stats().queued_commands > 4000)
    other = executor.create_stream()
    assert other.download(other.run("add", [1], 1)) == [2]
    thread.join(0.2)
    assert queued[0] < 4200
    gate.open()
    thread.join()
    stream.sync()


async def test_drain_waits_for_credit(aio_executor):
    stream = aio_executor.create_stream()
    gate = Gate(stream)
    await stream.drain()
    for _ in range(5000):
        stream.run("add", gate.array, 1)
    draining = asyncio.create_task(stream.drain())
    await aio_executor.stats()
    assert not draining.done()
    await gate.open()
    await draining


async def test_the_server_stops_reading_from_a_client_that_ignores_credit(raw):
    await raw.enqueue(declare(1, 2, 1))
    megabyte = np.zeros(1 << 18)
    for handle in range(10, 200):
        enqueuing = raw.enqueue(upload(1, handle, megabyte))
        if not (await asyncio.wait([asyncio.ensure_future(enqueuing)], timeout=1))[0]:
            break
    assert 60 < handle - 10 < 70
    await raw.send_chunks(2, bytes(4))
    assert await enqueuing.code() == grpc.StatusCode.OK
