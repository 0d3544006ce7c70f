"""A model that crashes ONNX Runtime, or takes all memory, fails its own run and no other."""

import concurrent.futures
import shutil

import numpy as np
import psutil
import pytest

import deviced
from deviced import OnnxModel
from support.models import COUNTING, DIVIDING, FATAL, dense, in_process, load, parsed, saved
from support.oracle import assert_same, downloaded
from support.processes import wait_until
from support.team import team_server

X = np.random.default_rng(1).standard_normal((5, 4), "float32")
GREEDY = """greedy (int64[1] n) => (float y) {
    ones = ConstantOfShape<value = float[1] {1}>(n)
    sines = Sin(ones)
    y = ReduceMax<keepdims = 0>(sines)
}"""


def model_processes(executor):
    return psutil.Process(executor.pid).children()


def test_a_crash_fails_the_run_that_caused_it_and_none_beside_it(team):
    alice, bob = team.executor_of("alice"), team.executor_of("bob")
    pid, kept = alice.pid, alice.create_stream().upload(X)
    alice.container("shared").put("divide", load(alice, DIVIDING))
    alice.container("shared").share(["bob"])
    counting, turns = load(alice, COUNTING), 400_000
    (first,) = model_processes(alice)

    idle = first.cpu_times().user
    innocent = alice.create_stream().run(counting, turns=turns, go=True, x=0.0)["y"]
    wait_until(lambda: first.cpu_times().user > idle + 0.02)
    divide, stream = bob.container("alice:shared").get("divide"), bob.create_stream()
    stream.run(divide, FATAL)
    with pytest.raises(
        deviced.InvalidArgument, match="ONNX Runtime was ended by signal 8"
    ) as fault:
        stream.sync()

    assert fault.value.reason == "MODEL_FAILED"
    assert np.asarray(innocent) == turns * (turns - 1) / 2
    assert np.asarray(bob.create_stream().run(divide, a=[7], b=[2])["c"]) == 3
    assert_same(np.asarray(kept), X)
    assert alice.pid == bob.pid == pid
    wait_until(lambda: len(model_processes(alice)) == 1)


def test_identities_have_processes_of_their_own_which_end_with_their_executor(team):
    alice, bob = team.executor_of("alice"), team.executor_of("bob")
    held = [load(alice, DIVIDING), load(alice, COUNTING)]
    (hers,) = model_processes(alice)
    with pytest.raises(deviced.InvalidArgument, match="signal 8"):
        bob.create_stream().run(load(bob, DIVIDING), FATAL)["c"].spec()
    assert np.asarray(alice.create_stream().run(held[0], a=[9], b=[3])["c"]) == 3
    assert model_processes(alice) == [hers]
    psutil.Process(alice.pid).kill()
    wait_until(lambda: not hers.is_running() or hers.status() == psutil.STATUS_ZOMBIE)


def test_a_crash_while_loading_refuses_that_model_alone(executor, stream):
    divide = load(executor, DIVIDING)
    folded = "folded (int32[2] x) => (int32[2] y) { c = Div(a, b) y = Add(c, x) }"
    with pytest.raises(deviced.InvalidArgument, match=r"does not load.*signal 8") as fault:
        load(executor, folded, **{name: np.int32(x) for name, x in FATAL.items()})
    assert fault.value.reason == "BAD_MODEL"
    assert np.asarray(stream.run(divide, a=[9], b=[3])["c"]) == 3


@pytest.mark.parametrize("files", ["kept", "removed", "never kept"])
def test_a_model_outlives_its_process_with_or_without_its_files(tmp_path, files):
    file = saved(dense(), tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    flags = {"state_dir": tmp_path / "state", "model_cache_bytes": (files != "never kept") << 20}
    with deviced.local_server(**flags) as address, deviced.connect(address) as client:
        executor = client.get_or_create_executor("cpu:0")
        model = executor.get_or_create_primitive(OnnxModel(file))
        if files == "removed":
            shutil.rmtree(tmp_path / "state")
        for _ in range(2):
            (process,) = model_processes(executor)
            process.kill()
            assert_same(
                downloaded(executor.create_stream().run(model, X)), in_process(dense(), x=X)
            )
            wait_until(lambda: downloaded(executor.create_stream().run(model, X)))
            wait_until(lambda: len(model_processes(executor)) == 1)


def test_a_model_s_scratch_memory_is_bounded_by_its_identity_s_quota(short_dir):
    with team_server(short_dir, quota_memory="64MiB") as team:
        bob = team.executor_of("bob")
        greedy = load(bob, GREEDY)
        with pytest.raises(deviced.ResourceExhausted, match="more than its 67,108,864 bytes"):
            bob.create_stream().run(greedy, [200_000_000])["y"].spec()
        y = bob.create_stream().run(greedy, [4_000_000])["y"]
        assert np.asarray(y) == pytest.approx(np.sin(1))


def test_an_identity_s_loaded_models_have_only_so_many_files(team, tmp_path):
    def scattered(seed):
        weights = {f"w{n}": np.float32([seed, n]) for n in range(1500)}
        model = parsed(f"s (float[2] x) => (float[2] y) {{ y = Sum(x, w7, w{seed}) }}", **weights)
        options = {"save_as_external_data": True, "all_tensors_to_one_file": False}
        return OnnxModel(saved(model, tmp_path / str(seed) / "m.onnx", **options))

    bob, models = team.executor_of("bob"), list(map(scattered, range(3)))
    held = list(map(bob.get_or_create_primitive, models[:2]))
    with pytest.raises(deviced.ResourceExhausted, match="4,503 model_files"):
        bob.get_or_create_primitive(models[2])
    del held
    y = bob.create_stream().run(bob.get_or_create_primitive(models[2]), [0, 0])["y"]
    assert np.asarray(y).tolist() == [4, 9]


def test_a_retry_that_never_ends_holds_up_no_other(team):
    alice = team.executor_of("alice")
    counting, divide = load(alice, COUNTING), load(alice, DIVIDING)
    (first,) = model_processes(alice)
    idle, endless = first.cpu_times().user, alice.create_stream()
    endless.run(counting, turns=2**62, go=True, x=0.0)
    wait_until(lambda: first.cpu_times().user > idle + 0.02)
    for _ in range(2):
        with pytest.raises(deviced.InvalidArgument, match="signal 8"):
            alice.create_stream().run(divide, FATAL)["c"].spec()
    endless.cancel()
    wait_until(lambda: alice.stats().queued_commands == 0)


def test_a_cancelled_run_that_cannot_stop_ends_with_its_process(team):
    alice = team.executor_of("alice")
    divide, stream = load(alice, DIVIDING), alice.create_stream()
    (process,) = model_processes(alice)
    process.suspend()
    with pytest.raises(deviced.DeadlineExceeded):
        stream.run(divide, a=[9], b=[3])["c"].spec(timeout=0.3)
    stream.cancel()
    wait_until(lambda: not process.is_running())
    assert np.asarray(alice.create_stream().run(divide, a=[9], b=[3])["c"]) == 3


def test_a_model_that_is_loading_goes_with_its_token(team):
    alice, operator = team.executor_of("alice"), team.operator
    held = load(alice, DIVIDING)
    (process,) = model_processes(alice)
    process.suspend()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        loading = pool.submit(load, alice, COUNTING)
        wait_until(lambda: operator.get_executor("cpu:0").memory_in_use() > 2 << 20)
        operator.tokens.revoke("alice")
        assert isinstance(loading.exception(), deviced.Error)
    process.resume()
    wait_until(lambda: not process.is_running())
    assert (operator.primitive_cache.stats().size, list(held.inputs)) == (0, ["a", "b"])


def test_a_model_is_loaded_again_though_its_files_go_meanwhile(tmp_path):
    with deviced.local_server(state_dir=tmp_path) as address, deviced.connect(address) as client:
        divide = load(executor := client.get_or_create_executor("cpu:0"), DIVIDING)
        (process,) = model_processes(executor)
        process.kill()
        wait_until(lambda: not model_processes(executor))
        c = executor.create_stream().run(divide, a=[9], b=[3])["c"]
        wait_until(lambda: model_processes(executor))
        shutil.rmtree(tmp_path / "models")
        assert np.asarray(c) == 3
