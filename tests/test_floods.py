"""Floods of calls, from strangers and from one identity, are refused and harm nobody else."""

import asyncio
import contextlib
import resource
import socket

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import deviced
from deviced.common.address import parse_address
from support.models import DIVIDING, load
from support.processes import PATIENCE, server_process, until, wait_until
from support.raw import Raw, error_info, op, request, upload

MIB = 1 << 20
QUOTA = 64 * MIB


def assert_serves(client):
    stream = client.get_or_create_executor("cpu:0").create_stream()
    assert np.asarray(stream.run("negative", np.ones(MIB))).sum() == -MIB


async def test_strangers_get_only_so_many_health_watches(team):
    async with grpc.aio.insecure_channel(team.tcp_address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        watches = [health.Watch(health_pb2.HealthCheckRequest(service=f"{n}")) for n in range(256)]
        assert {(await x.read()).status for x in watches} == {
            health_pb2.HealthCheckResponse.SERVICE_UNKNOWN
        }
        anything = health_pb2.HealthCheckRequest()
        assert await health.Watch(anything).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert (await health.Check(anything)).status == health_pb2.HealthCheckResponse.SERVING

        async def is_taken():
            with contextlib.suppress(grpc.RpcError):
                return await health.Watch(anything).read()

        watches.pop().cancel()
        await until(is_taken)


def test_silent_connections_leave_descriptors_for_the_rest_and_are_dropped(short_dir):
    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    flags = "--listen", f"127.0.0.1:0,unix:{short_dir}/s", "--state-dir", short_dir / "state"
    with (
        server_process(*flags, preexec_fn=few_descriptors) as server,
        contextlib.ExitStack() as at_end,
    ):
        where = "127.0.0.1", parse_address(server.address).port
        silent = [
            at_end.enter_context(socket.create_connection(where, PATIENCE)) for _ in range(300)
        ]
        assert silent[-1].recv(99) == b""
        assert 100 < psutil.Process(server.pid).num_fds() < 150
        operator = at_end.enter_context(deviced.connect(f"unix:{short_dir}/s"))
        assert_serves(operator)
        while silent[0].recv(99):  # The server's own greeting.
            pass
        wait_until(lambda: psutil.Process(server.pid).num_fds() < 50)
        with deviced.connect(server.address, token=operator.tokens.create("late")) as late:
            assert_serves(late)


@contextlib.asynccontextmanager
async def offender(team):
    token = team.operator.tokens.create("alice", buffer_bytes=QUOTA)
    team.tokens["alice"] = token
    # With no probing, this end takes little of what it does not read.
    async with grpc.aio.insecure_channel(
        team.tcp_address, [("grpc.http2.bdp_probe", 0)]
    ) as channel:
        yield await Raw.open(channel, token)


async def refusal_among(calls):
    await until(lambda: any(each.done() for each in calls))
    refused = next(each for each in calls if each.done())
    with pytest.raises(grpc.RpcError, match="alice would have") as raised:
        await (refused.read() if hasattr(refused, "read") else refused)
    return error_info(raised.value).metadata


async def test_a_burst_of_calls_is_served_up_to_the_identity_s_limit(team):
    async with offender(team) as raw:
        watches = [raw.call("WatchDevices") for _ in range(16_384)]
        await asyncio.gather(*(each.read() for each in watches))
        with pytest.raises(deviced.ResourceExhausted, match="alice would have 16,385 calls"):
            team.member("alice")
        assert_serves(team.member("bob"))


def parked_request(raw):
    never = raw.scope | {"after": 99}
    return raw.call("HasPrimitive", scope=never, primitive_descriptor=op("x" * 4 * MIB))


def parked_upload(raw):
    first = request("Upload", scope=raw.scope | {"after": 99}, array=5)
    return raw.send_all("Upload", first, *[request("Upload", data=bytes(MIB))] * 20)


def unread_download(raw):
    return raw.scoped("Download", array=2)


@pytest.mark.parametrize("park", [parked_request, parked_upload, unread_download])
async def test_calls_that_stall_hold_no_more_than_the_quota(team, park):
    server = psutil.Process(team.operator.server_info().pid)
    async with offender(team) as raw:
        await raw.enqueue(upload(1, 2, np.ones(1_900_000)))
        attached, before, calls = await raw.attach(), server.memory_info().rss, []
        for _ in range(60):
            calls.append(park(raw))
            await raw.call("ListDevices")
        assert (await refusal_among(calls))["quota"] == "buffer_bytes"
        await until(lambda: sum(not each.done() for each in calls) <= 9)
        await until(lambda: server.memory_info().rss < before + 2 * QUOTA)
        assert_serves(team.member("bob"))
        for each in (*calls, attached):
            each.cancel()
        await raw.call("ListDevices")
        assert_serves(team.member("alice"))


async def test_answers_that_nobody_takes_count_over_all_leases(team):
    async with offender(team) as raw:
        leases, calls = [await Raw.open(raw.channel, team.tokens["alice"]) for _ in range(2)], []
        for each in leases:
            await each.enqueue(upload(1, 2, np.ones(MIB // 4)))
            calls.append(await each.attach())
            read = {"executor_id": each.executor_id, "query": {"read": {"array": 2}}}
            batches = [*[read] * 49, read | {"commands": [upload(1, 3, [7])]}]
            await calls[-1].write(request("Attach", batches=batches))
            await each.call("GetStream", scope=each.scope | {"after": 51}, stream=1)
        answers = []
        while len(answers) < 50:
            answers += (each.answer for each in (await calls[1].read()).notices)
        assert {each.error.reason for each in answers} == {"", "OVER_QUOTA"}
        download = leases[1].scoped("Download", array=3)
        assert (await download.read()).data == np.float32(7).tobytes()


async def test_models_on_their_way_must_fit_the_memory_quota_together(team):
    def begin(number):
        files = [{"size_bytes": 50 * MIB, "sha256": f"{number:064}"}]
        wanted = {"scope": raw.scope, "primitive_descriptor": {"model": {"files": files}}}
        calls.append(call := raw.start("UploadModel"))
        return call.write(request("UploadModel", request=wanted))

    async with offender(team) as raw:
        calls = []
        for number in range(3):
            await begin(number)
        assert (await refusal_among(calls))["wanted"] == str(150 * MIB)


async def test_answers_that_are_kept_for_resuming_refuse_nothing(team):
    team.member("alice", buffer_bytes=8 * MIB)
    async with contextlib.AsyncExitStack() as at_end:
        for _ in range(4):
            connecting = deviced.aio.connect(team.tcp_address, token=team.tokens["alice"])
            client = await at_end.enter_async_context(connecting)
            stream = (await client.get_or_create_executor("cpu:0")).create_stream()
            x = stream.upload(np.ones(MIB, "uint8"))
            copies = await asyncio.gather(*(stream.download(x) for _ in range(6)))
            assert np.sum(copies) == 6 * MIB


async def test_an_upload_that_is_turned_away_fails_its_stream_with_the_figures(team):
    stream = team.executor_of("alice", buffer_bytes=MIB).create_stream()
    with pytest.raises(deviced.ResourceExhausted, match="buffer_bytes"):
        stream.upload(np.ones(MIB))
    with pytest.raises(deviced.Cancelled, match="its upload failed: alice would have"):
        stream.sync()
    async with deviced.aio.connect(team.tcp_address, token=team.tokens["alice"]) as client:
        stream = (await client.get_or_create_executor("cpu:0")).create_stream()
        with pytest.raises(deviced.Cancelled, match="its quota is 1,048,576"):
            await stream.download(stream.upload(np.ones(MIB)))


def test_a_model_s_small_result_comes_though_the_buffers_are_full(team):
    divide = load(alice := team.executor_of("alice"), DIVIDING)
    team.operator.tokens.set_quotas("alice", buffer_bytes=1)
    assert np.asarray(alice.create_stream().run(divide, a=[9], b=[3])["c"]) == 3
