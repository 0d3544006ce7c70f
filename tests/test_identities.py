"""Tokens, roles, and what one identity can and cannot learn of another."""

import concurrent.futures
import grp
import json
import os
import pwd
import shlex

import grpc
import numpy as np
import pytest

import deviced
from deviced.v1 import lease_pb2
from support.models import dense, in_process
from support.oracle import assert_same
from support.processes import BIN, is_gone, run, script, wait_until
from support.raw import METHODS, error_info, multicallable, request
from support.team import team_server
from support.work import Gate

X = np.random.default_rng(1).standard_normal((5, 4), "float32")
MODEL = deviced.OnnxModel(dense().SerializeToString())

FOR_ADMINS = """
    CreateToken ListTokens SetQuotas RevokeToken EvictClient DrainDevice ResumeDevice
    SetPrimitiveCacheCapacity ClearPrimitiveCache
"""
FOR_VIEWERS = """
    GetServerInfo GetIdentity ListDevices LookupDevice NumDeviceType DebugString Diagnose
    DeviceMappingString GetDeviceState WatchDevices GetExecutor ListExecutors GetExecutorStats
    GetPrimitiveCacheStats CreateLease Attach CloseLease ListClients
"""


def test_each_role_is_refused_just_the_methods_above_it(team):
    def refused(role):
        metadata = [("authorization", f"Bearer {team.operator.tokens.create(role, role)}")]
        for name, method in METHODS.items():
            garbage = iter([b"\xff"]) if method.client_streaming else b"\xff"
            with pytest.raises(grpc.RpcError) as raised:  # noqa: PT012
                answer = multicallable(channel, name, encoded=True)(garbage, metadata=metadata)
                next(answer)
            reason = raised.value.code().name
            assert reason in ("PERMISSION_DENIED", "INVALID_ARGUMENT")
            yield from [name] * (reason == "PERMISSION_DENIED")

    with grpc.insecure_channel(team.tcp_address) as channel:
        assert set(refused("view")) == METHODS.keys() - set(FOR_VIEWERS.split())
        assert set(refused("run")) == {*FOR_ADMINS.split(), "CloseExecutor"}
        assert set(refused("code")) == set(FOR_ADMINS.split())
        assert set(refused("admin")) == set()


def test_roles_hold_within_a_method_too(team):
    shared = team.operator.get_or_create_executor("cpu:0")
    viewer, runner, coder = (team.member(each, each) for each in ("view", "run", "code"))
    with pytest.raises(
        deviced.PermissionDenied, match="work needs the role run, and view has view"
    ):
        viewer.get_executor("cpu:0").create_stream().sync()
    with pytest.raises(deviced.PermissionDenied, match="a sandbox needs the role code"):
        runner.get_or_create_executor("cpu:0", sandbox=True)
    with pytest.raises(deviced.PermissionDenied, match="closing a shared executor"):
        coder.get_executor("cpu:0").close()
    sandboxes = [x.get_or_create_executor("cpu:0", sandbox=True) for x in (coder, team.operator)]
    assert len({each.pid for each in (shared, *sandboxes)}) == 3
    assert [len(each.list_executors()) for each in (runner, coder, team.operator)] == [1, 2, 3]
    with grpc.insecure_channel(team.tcp_address) as channel, pytest.raises(grpc.RpcError) as raised:
        multicallable(channel, "CloseExecutor")(
            request("CloseExecutor", executor_id=sandboxes[1].id),
            metadata=[("authorization", f"Bearer {team.tokens['code']}")],
        )
    assert error_info(raised.value).reason == "NOT_YOURS"
    sandboxes[0].close()


def test_containers_are_private_until_shared_and_then_only_read(team):
    alice, bob, carol = map(team.executor_of, ("alice", "bob", "carol"))
    alice.container("c").update({"x": X, "model": alice.get_or_create_primitive(MODEL)})
    bob.container("c").put("x", [1])
    theirs = bob.container("alice:c")
    assert (bob.container("c").keys(), np.asarray(bob.container("c").get("x"))) == (["x"], [1])
    for attempt in (theirs.keys, bob.container("alice:absent").keys, lambda: theirs.get("x")):
        with pytest.raises(deviced.NotFound, match="is shared with bob"):
            attempt()
    assert [each.owner for each in team.member("bob").list_containers()] == ["bob"]

    alice.container("c").share("bob")
    x, model = theirs.get_many("x", "model")
    assert_same(np.asarray(bob.create_stream().run(model, x)["y"]), in_process(dense(), x=X)["y"])
    for attempt in (
        lambda: theirs.put("y", [1]),
        lambda: theirs.delete("x"),
        lambda: theirs.get_or_create("y", list),
        lambda: theirs.share("*"),
        lambda: team.member("bob").clear_containers("alice:c"),
    ):
        with pytest.raises(deviced.PermissionDenied):
            attempt()
    owner = team.operator.get_executor("cpu:0")
    for attempt in (carol.container("alice:c").keys, owner.container("alice:c").views):
        with pytest.raises(deviced.NotFound):
            attempt()
    alice.container("c").share()
    assert_same(owner.container("alice:c").view("x"), X)
    alice.container("c").share([])
    with pytest.raises(deviced.NotFound):
        theirs.keys()
    team.operator.clear_containers("alice:c")
    assert [(each.owner, each.name) for each in team.operator.list_containers()] == [("bob", "c")]


def test_a_digest_or_an_id_yields_nothing_of_another_s(team):
    alice, bob = map(team.executor_of, ("alice", "bob"))
    graph = deviced.trace(lambda x: x + X, X)
    for descriptor in (MODEL, graph):
        assert alice.get_or_create_primitive(descriptor).cache_status == "miss"
        assert not bob.has_primitive(descriptor)
    assert (
        team.member("bob").primitive_cache.entries()
        == team.operator.primitive_cache.entries()
        == []
    )
    with pytest.raises(deviced.FailedPrecondition, match="give its file"):
        bob.get_or_create_primitive(deviced.OnnxModel.from_proto(MODEL.proto.model))
    assert [bob.get_or_create_primitive(x).cache_status for x in (MODEL, graph)] == ["miss"] * 2
    stolen = lease_pb2.CloseLeaseRequest(lease_id=alice._session.lease_id)
    with grpc.insecure_channel(team.tcp_address) as channel, pytest.raises(grpc.RpcError):
        multicallable(channel, "CloseLease")(
            stolen, metadata=[("authorization", f"Bearer {team.tokens['bob']}")]
        )
    alice.create_stream().sync()


def test_revoking_ends_all_that_an_identity_has(team):
    alice, bob = team.member("alice", "code"), team.executor_of("bob")
    executor, sandbox = (alice.get_or_create_executor("cpu:0", sandbox=x) for x in (False, True))
    executor.container("c").update({"x": X, "model": executor.get_or_create_primitive(MODEL)})
    Gate(stream := executor.create_stream())
    with concurrent.futures.ThreadPoolExecutor() as pool, alice.watch_devices() as watch:
        next(watch)
        waits = pool.submit(stream.sync), pool.submit(next, watch)
        team.operator.tokens.revoke("alice")
        assert all("revoked" in str(each.exception()) for each in waits)
    with pytest.raises(deviced.LeaseExpired, match="revoked"):
        alice.list_devices()
    with pytest.raises(deviced.Unauthenticated, match="revoked"):
        team.member("alice")
    wait_until(lambda: bob.memory_in_use() == 0 and is_gone(sandbox.pid))
    del team.tokens["alice"]
    namesake = team.executor_of("alice")
    assert namesake.container("c").keys() == []
    assert namesake.get_or_create_primitive(MODEL).cache_status == "miss"


def test_tokens_are_stored_hashed_and_outlive_the_server(short_dir):
    state = short_dir / "state"
    with team_server(short_dir, state_dir=state) as team:
        token = team.operator.tokens.create("alice", "view", streams=7)
        revoked = team.operator.tokens.create("bob")
        team.operator.tokens.revoke("bob")
        for name, error in [
            ("alice", deviced.AlreadyExists),
            ("../x", deviced.InvalidArgument),
            ("owner", deviced.InvalidArgument),
        ]:
            with pytest.raises(error):
                team.operator.tokens.create(name)
    assert [token in each.read_text() for each in (state / "tokens").iterdir()] == [False]
    (state / "tokens" / "damaged.json").write_text('{"format": 1')
    (short_dir / "2").mkdir()
    with (
        team_server(short_dir, state_dir=state) as team,
        team_server(short_dir / "2", state_dir=state) as twin,
    ):
        with pytest.raises(deviced.Unauthenticated):
            deviced.connect(team.tcp_address, token=revoked)
        with deviced.connect(team.tcp_address, token=token) as client:
            found = client.identity()
            assert (found.name, found.role, found.quotas["streams"]) == ("alice", "view", 7)
            twin.operator.tokens.revoke("alice")
            wait_until(lambda: len(team.operator.list_clients()) == 1)


def test_a_token_file_of_format_1_opens(short_dir):
    (folder := short_dir / "state" / "tokens").mkdir(0o700, parents=True)
    digest = "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"  # Of "secret".
    identity = {"name": "ci", "role": "ROLE_CODE", "quotas": {"memory_bytes": "1024"}}
    (folder / "ci.json").write_text(
        json.dumps({"format": 1, "sha256": digest, "identity": identity})
    )
    with team_server(short_dir, state_dir=folder.parent) as team:
        found = deviced.connect(team.tcp_address, token="secret").identity()
    assert (found.name, found.role, found.quotas["memory_bytes"]) == ("ci", "code", 1024)


def test_from_an_open_port_to_a_first_result(short_dir):
    flags = {"listen": [f"unix:{short_dir}/s", "0.0.0.0:0"], "state_dir": short_dir / "state"}

    def create(name, *options):
        done = run(BIN / "deviced", "token", "create", name, *options, "--address", address)
        return dict(each.split("=") for each in shlex.split(done.stdout)[1:])

    with deviced.local_server(**flags) as address:
        first = create("laptop", "--host", "localhost", "--memory", "1 GB", "--lease-time", "1h30m")
        assert (
            run(*script(None, "print(np.asarray(stream.upload(3) * 2))"), env=first).stdout == "6\n"
        )
        quotas = json.loads(run(BIN / "deviced", "whoami", "--json", env=first).stdout)
        assert (quotas["memory_bytes"], quotas["lease_seconds"]) == (10**9, 5400)
        where, token = first["DEVICED_ADDRESS"], first["DEVICED_TOKEN"]
        deviced.connect(where, token=token, ca=short_dir / "state/tls/cert.pem").close()
        with pytest.raises(deviced.Unauthenticated, match="another certificate"):
            deviced.connect(where, token=token, ca=f"sha256:{'0' * 64}")
        with pytest.raises(deviced.Unavailable, match="DEVICED_CA"):
            deviced.connect(where, token=token, ca="none")
    with deviced.local_server(**flags) as address:
        assert create("second")["DEVICED_CA"] == first["DEVICED_CA"]
    with deviced.local_server(**flags, plaintext=True) as address:
        assert (meshed := create("meshed", "--host", "127.0.0.1"))["DEVICED_CA"] == "none"
        assert "meshed" in run(BIN / "deviced", "whoami", env=meshed).stdout


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
def test_a_group_s_users_connect_as_themselves_with_views(short_dir):
    nobody, daemon = map(pwd.getpwnam, ("nobody", "daemon"))
    group = grp.getgrgid(nobody.pw_gid)
    short_dir.chmod(0o755)

    def as_user(user, groups, code):
        """It gives up root only after its imports, which may lie in root's own folders."""
        program = f"""if True:
            import os, grpc._channel, numpy as np, deviced.public, deviced
            os.setgroups({groups}); os.setgid({user.pw_gid}); os.setuid({user.pw_uid})
            try:
                client = deviced.connect({address!r})
                executor = client.get_or_create_executor("cpu:0")
                print(client.identity().name, client.identity().role, {code})
            except deviced.Error as error:
                print(type(error).__name__)
        """
        done = run(BIN / "python", "-c", program)
        return done.stdout.strip() or done.stderr

    flags = {"listen": f"unix:{short_dir}/s", "socket_group": group.gr_name}
    with deviced.local_server(**flags) as address, deviced.connect(address) as owner:
        assert owner.identity().role == "admin"
        executor = owner.get_or_create_executor("cpu:0")
        for name in ("open", "closed"):
            executor.container(name).put("x", [1, 2])
        executor.container("open").share()
        view = "executor.container('owner:{}').view('x')".format
        assert as_user(nobody, [], view("open")) == "unix:nobody run [1 2]"
        assert as_user(nobody, [], view("closed")) == "NotFound"
        assert as_user(nobody, [], "client.primitive_cache.clear()") == "PermissionDenied"
        assert (
            as_user(daemon, [group.gr_gid], "executor.container('open').keys()")
            == "unix:daemon run []"
        )
        assert as_user(daemon, [], "0") == "Unavailable"
        with grpc.insecure_channel(address) as channel:
            bare = multicallable(channel, "GetIdentity")(request("GetIdentity")).identity
        assert bare.name == f"group:{group.gr_name}"
