import socket

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import deviced
from support.processes import run, script
from support.raw import METHODS, error_info, multicallable
from support.tls import make_certificates


@pytest.fixture(scope="module")
def tcp_address():
    with deviced.local_server(listen="127.0.0.1:0", admin_token="secret") as address:
        yield address


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer ", "secret", "Basic secret"])
async def test_every_method_but_health_needs_the_token(tcp_address, header):
    metadata = [("authorization", header)] if header else []
    async with grpc.aio.insecure_channel(tcp_address) as channel:
        calls = [
            multicallable(channel, name, encoded=True)(
                None if method.client_streaming else b"", metadata=metadata
            )
            for name, method in METHODS.items()
        ]
        reflection = reflection_pb2_grpc.ServerReflectionStub(channel)
        calls.append(reflection.ServerReflectionInfo(metadata=metadata))
        assert {await each.code() for each in calls} == {grpc.StatusCode.UNAUTHENTICATED}
        with pytest.raises(grpc.RpcError) as failure:
            await calls[-2]
        assert error_info(failure.value).domain == "deviced"
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING


async def test_reflection_lists_the_services_that_the_guard_test_walks(address):
    async with grpc.aio.insecure_channel(address) as channel:
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo([request])
        listed = {each.name for each in (await call.read()).list_services_response.service}
    ours = {method.containing_service.full_name for method in METHODS.values()}
    assert listed == ours | {"grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"}


def test_the_client_says_what_is_wrong_with_its_token(tcp_address):
    for token, cause in ((None, "set DEVICED_TOKEN"), ("other", "token is wrong")):
        with pytest.raises(deviced.Unauthenticated, match=cause):
            deviced.connect(tcp_address, token=token)


def test_executors_do_not_get_the_token(tcp_address):
    with deviced.connect(tcp_address, token="secret\n") as client:
        environment = psutil.Process(client.get_or_create_executor("cpu:0").pid).environ()
    assert "secret" not in environment.values()


def test_local_connections_ignore_proxy_variables(tcp_address):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        env = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], proxy)
        env |= {"no_proxy": "", "DEVICED_TOKEN": "secret"}
        done = run(*script(tcp_address, "print(stream.ok())"), env=env)
    assert done.stdout == "True\n", done.stderr


async def test_tls_serves_those_who_trust_its_authority_and_have_the_token(short_dir, tmp_path):
    ca, cert, key = make_certificates(short_dir)
    stranger, *_ = make_certificates(tmp_path)
    flags = {"listen": "127.0.0.1:0", "tls_cert": cert, "tls_key": key}
    values = np.arange(1 << 19)
    with deviced.local_server(admin_token="secret", **flags) as address:
        with deviced.connect(address, token="secret", ca=ca) as client:
            client.get_or_create_executor("cpu:0").container().put("x", values)
        async with deviced.aio.connect(address, token="secret", ca=ca.read_bytes()) as client:
            executor = await client.get_executor("cpu:0")
            found = await executor.create_stream().download(await executor.container().get("x"))
            np.testing.assert_array_equal(found, values)
        with pytest.raises(deviced.Unauthenticated):
            deviced.connect(address, ca=ca)
        for wrong in (None, stranger):
            with pytest.raises(deviced.Unavailable, match="DEVICED_CA"):
                deviced.connect(address, token="secret", ca=wrong)
