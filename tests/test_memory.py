import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deviced
from deviced_server.executor.account import Account
from deviced_server.executor.link_pb2 import Terms
from deviced_server.executor.memory import MemoryPool
from support.processes import wait_until
from support.raw import declare, op, spec
from support.work import Gate

MIB = 1 << 20
LIMIT = 64 * MIB


@pytest.fixture(scope="module")
def address(lane):
    with deviced.local_server(host_devices=2, host_memory="128 MiB", lane=lane) as address:
        yield address


@pytest.fixture(autouse=True)
def _starts_empty(executor):
    wait_until(lambda: executor.memory_in_use() == 0)


def mebibytes(stream, count):
    return stream.run("ones", shape=count * MIB, dtype="uint8")


def test_dropped_arrays_are_freed_while_the_client_is_idle(address, stream):
    arrays = [mebibytes(stream, 1), stream.upload(np.ones(3))]
    stream.sync()
    with deviced.connect(address) as other:
        watched = other.get_executor("cpu:0")
        assert watched.memory_in_use() == MIB + 24
        arrays.clear()
        wait_until(lambda: watched.memory_in_use() == 0)


def test_more_frees_than_fit_a_batch(executor, stream):
    arrays = [stream.run("ones", shape=(), dtype="uint8") for _ in range(70_000)]
    assert executor.memory_in_use() == 70_000
    arrays.clear()
    assert executor.memory_in_use() == 0


def test_a_reshape_shares_its_memory(executor, stream):
    flat = mebibytes(stream, 40)
    square = stream.run("reshape", flat, shape=(40, MIB))
    del flat
    stream.sync()
    assert executor.memory_in_use() == square.nbytes


def test_a_deep_queue_needs_only_its_live_arrays(stream):
    gate = Gate(stream)
    x = mebibytes(stream, 30)
    for _ in range(20):
        x = stream.run("add", x, 1)
    gate.open()
    assert stream.download(stream.run("max", x)) == 21


def test_streams_and_uploads_wait_for_memory_that_running_work_frees(executor):
    streams = [executor.create_stream() for _ in range(3)]
    host = np.ones(25 * MIB, np.uint8)
    results = [s.run("sum", mebibytes(s, 40)) for s in streams for _ in range(2)]
    results += [streams[0].run("sum", host) for _ in range(6)]
    assert [np.asarray(each) // MIB for each in results] == [40] * 6 + [25] * 6
    assert executor.stats().memory_peak <= LIMIT


@pytest.mark.parametrize("size", [30, 1 << 24], ids=["over what is free", "over the limit"])
def test_running_out_fails_that_stream_alone(executor, stream, size):
    kept = mebibytes(stream, 40)
    mebibytes(stream, size)
    with pytest.raises(deviced.ResourceExhausted, match="are free") as shortage:
        stream.sync()
    assert shortage.value.reason == "OUT_OF_MEMORY"
    assert shortage.value.metadata == {
        "requested_bytes": str(size * MIB),
        "free_bytes": str(24 * MIB),
    }
    other = executor.create_stream()
    assert other.download(other.run("min", kept)) == 1


async def test_an_upload_that_cannot_fit_fails_its_stream(stream, aio_executor):
    too_large = np.broadcast_to(np.uint8(1), LIMIT + 1)
    with pytest.raises(deviced.ResourceExhausted):
        stream.upload(too_large)
    awaiting = aio_executor.create_stream()
    awaiting.upload(too_large)
    with pytest.raises(deviced.ResourceExhausted):
        await awaiting.sync()


def test_idle_blocks_are_reused_given_up_at_need_and_returned_in_time(executor, stream):
    def after(size):
        mebibytes(stream, size)
        stream.sync()
        return executor.stats().memory_pooled // MIB

    assert after(64) == 64
    assert [after(8), after(8), after(16)] == [8, 8, 24]
    wait_until(lambda: executor.stats().memory_pooled == 0)


@given(st.lists(st.tuples(st.sampled_from(["take", "claim", "free"]), st.integers(0, 600))))
def test_the_pool_stays_inside_its_limit_and_lends_no_block_twice(steps):
    driver = SimpleNamespace(is_host=True, allocate=lambda size: np.empty(size, np.uint8))
    pool, held = MemoryPool("CPU:0", 1000, driver), []

    account = Account(pool, Terms())

    def footprint():
        return sum(each.nbytes if each.block is None else len(each.block) for each in held)

    for action, size in steps:
        if action == "free":
            del held[: size % 3]
        elif size > 1000 - footprint():
            with pytest.raises(deviced.ResourceExhausted):
                getattr(account, action)(size)
        else:
            held.append(getattr(account, action)(size))
        pool.collect()
        assert pool.in_use == account.in_use == sum(each.nbytes for each in held)
        assert footprint() + pool.pooled <= 1000
        blocks = [(id(e.block), len(e.block) >= e.nbytes) for e in held if e.block is not None]
        assert len(dict(blocks)) == len(blocks) == sum(fits for _, fits in blocks)


def test_jobs_that_fit_one_by_one_fit_when_queued_together(executor):
    streams = [executor.create_stream() for _ in range(8)]
    sums = [s.run("sum", s.run("add", mebibytes(s, 12), 1)) for s in streams]
    assert [np.asarray(each) for each in sums] == [24 * MIB] * 8


def test_a_failed_copy_or_put_keeps_nothing(client, executor, stream):
    there = client.get_or_create_executor("cpu:1").create_stream()
    hog, source = mebibytes(there, 40), mebibytes(stream, 40)
    there.copy_from(source)
    with pytest.raises(deviced.ResourceExhausted):
        there.sync()
    with pytest.raises(deviced.InvalidArgument):
        executor.container().update({"fine": source, "_reserved": source})
    del hog, source
    wait_until(lambda: executor.memory_in_use() == 0)


async def test_uploads_that_wait_for_memory_do_not_pile_up_in_the_server():
    with deviced.local_server(host_memory="16MiB", lane="off") as address:
        async with deviced.aio.connect(address) as client:
            stream = (await client.get_or_create_executor("cpu:0")).create_stream()
            sums = [stream.run("sum", np.ones(MIB, np.float32)) for _ in range(100)]
            assert await stream.download(sums[-1]) == MIB
            status = Path(f"/proc/{(await client.server_info()).pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < 200 * 1024


async def test_a_later_upload_that_begins_first_leaves_room_for_an_earlier_one(raw):
    count = 10 * MIB  # Of float32: only one such array fits.
    total = {"stream": 1, "run": {"inputs": [2], "outputs": [3]}}
    commands = declare(1, 2, count), total, declare(1, 4, count)
    await raw.enqueue(*commands, descriptors=[op("sum", spec(count))], frees=[2])
    chunks = [bytes(4 * MIB)] * 10
    later = raw.send_chunks(4, *chunks)
    await asyncio.wait([asyncio.ensure_future(later)], timeout=0.3)
    await raw.send_chunks(2, *chunks)
    await raw.scoped("SyncStream", stream=1)
