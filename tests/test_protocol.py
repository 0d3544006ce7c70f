"""The protocol as a client in another language meets it."""

import asyncio

import grpc
import numpy as np
import pytest

from support.raw import declare, error_info, op, request, spec, upload

NEGATE = op("negative", spec(1))


def run(stream, source, result):
    return {"stream": stream, "run": {"inputs": [source], "outputs": [result]}}


async def reason_of(call):
    with pytest.raises(grpc.RpcError) as failure:
        await call
    return error_info(failure.value).reason


async def test_the_unary_stream_calls(raw):
    await raw.scoped("CreateStream", stream=2, name="a", priority=-4)
    await raw.scoped("SetStreamName", stream=2, name="b")
    sub = (await raw.scoped("CreateSubStream", stream=2, sub_stream=3)).sub_stream
    assert (sub.id, sub.name, sub.priority) == (3, "Sub-stream of b", -4)
    await raw.scoped("ReturnSubStream", stream=2, sub_stream=3)
    assert (await raw.scoped("CreateSubStream", stream=2, sub_stream=4)).sub_stream.id == 3
    assert (
        await reason_of(raw.scoped("ReturnSubStream", stream=2, sub_stream=3)) == "UNKNOWN_HANDLE"
    )
    await raw.scoped("SyncStream", stream=2)

    await raw.enqueue(declare(2, 5, 1), {"stream": 2, "record": 6})
    state = (await raw.scoped("GetStream", stream=2)).stream
    assert (state.executor_id, state.queued_commands) == (raw.executor_id, 2)
    assert (state.rocm_compute_capability, state.HasField("platform_handle")) == ("gfx000", False)
    assert not (await raw.scoped("GetEvent", event=6)).done
    await raw.scoped("CancelStream", stream=2)
    assert (await raw.scoped("GetStream", stream=2)).stream.error.reason == "CANCELLED"
    assert await reason_of(raw.scoped("SyncEvent", event=6)) == "CANCELLED"
    await raw.scoped("CloseStream", stream=2)
    assert await reason_of(raw.scoped("GetStream", stream=4)) == "UNKNOWN_HANDLE"


async def test_a_call_waits_for_the_batch_that_it_follows(raw):
    download = raw.call("Download", scope=raw.scope | {"after": 1}, array=2)
    reading = asyncio.ensure_future(download.read())
    await raw.scoped("GetStream", stream=1)
    await raw.enqueue(upload(1, 2, [7]))
    assert (await reading).data == np.float32(7).tobytes()
    never = raw.call("GetStream", scope=raw.scope | {"after": 2}, stream=1)
    assert await reason_of(never) == "BAD_SEQUENCE"


async def test_a_batch_is_taken_once_and_in_order(raw):
    await raw.enqueue(sequence=1)
    for sequence in (1, 3):
        assert await reason_of(raw.enqueue(upload(1, 2, [1]), sequence=sequence)) == "BAD_SEQUENCE"
    assert (await raw.enqueue(upload(1, 2, [1]))).answer.sequence == 2


async def test_attach_reports_failures_before_answers_and_ends_after_the_last(raw):
    call = await raw.attach()
    assert await reason_of(raw.enqueue()) == "ALREADY_ATTACHED"
    mine = {"executor_id": raw.executor_id, "primitives": [{"primitive_descriptor": NEGATE}]}
    batches = [
        mine | {"commands": [upload(1, 2, [3]), run(1, 2, 3)], "query": {"read": {"array": 3}}},
        mine | {"commands": [run(1, 99, 4)], "query": {"sync": 4}},
        {"executor_id": 0, "query": {"sync": 1}},
    ]
    await call.write(request("Attach", batches=batches))
    await call.done_writing()
    notices = []
    while (response := await call.read()) is not grpc.aio.EOF:
        notices += response.notices
    answers = {each.answer.sequence: each.answer for each in notices if each.HasField("answer")}
    assert (answers[1].data, answers[1].spec.shape) == (np.float32(-3).tobytes(), [1])
    assert [answers[each].error.reason for each in (2, 3)] == ["UNKNOWN_HANDLE", "NO_EXECUTOR"]
    assert {each.rejection.sequence for each in notices} == {0, 2, 3}
    failure = [each.stream_failure.stream for each in notices].index(1)
    assert failure < [each.answer.sequence for each in notices].index(2)


async def test_a_cancelled_upload_leaves_no_array(raw):
    await raw.enqueue(declare(1, 2, 1 << 20))
    call = raw.channel.stream_unary("/deviced.v1.ArrayService/Upload")()
    await call.write(request("Upload", scope=raw.scope, array=2, data=bytes(9)).SerializeToString())
    while not (await raw.scoped("GetExecutorStats")).stats.memory_in_use >= 4 << 20:
        pass
    call.cancel()
    put = raw.scoped("PutResources", resources={"x": 2})
    assert await reason_of(put) in ("CANCELLED", "WRONG_BYTE_COUNT")
    assert (await raw.scoped("GetExecutorStats")).stats.memory_in_use < 4 << 20


async def test_answers_that_nobody_reads_stop_the_server_reading(raw):
    await raw.enqueue(upload(1, 2, np.zeros(1 << 18)))
    call = await raw.attach()
    read = {"executor_id": raw.executor_id, "query": {"read": {"array": 2}}}
    await call.write(request("Attach", batches=[read] * 1000))
    behind = raw.call("GetStream", scope=raw.scope | {"after": 300}, stream=1)
    assert not (await asyncio.wait([asyncio.ensure_future(behind)], timeout=1))[0]
    answers = 0
    while answers < 1000:
        answers += len((await call.read()).notices)
    assert await behind.code() == grpc.StatusCode.OK
