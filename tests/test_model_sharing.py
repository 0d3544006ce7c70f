"""A model is loaded once, kept within bounds, rolled out under load, and found after a restart."""

import concurrent.futures
import contextlib
import threading

import numpy as np
import psutil
import pytest

import deviced
from deviced import OnnxModel
from support.models import dense, in_process, parsed, saved
from support.oracle import assert_same, downloaded
from support.processes import script, started, wait_until

X = np.random.default_rng(1).standard_normal((5, 4), "float32")
MIB = 1 << 20


@contextlib.contextmanager
def serving(**flags):
    with deviced.local_server(**flags) as address, deviced.connect(address) as client:
        yield client, client.get_or_create_executor("cpu:0")


def large(seed):
    """64 MiB."""
    return OnnxModel(dense(seed, 4096, 4096).SerializeToString())


def test_32_racers_cause_one_load_though_the_uploader_is_killed(tmp_path):
    file, state = saved(dense(0, 4, 1 << 20), tmp_path / "model.onnx"), tmp_path / "state"
    stalling = f"""
        class Stalling(deviced.OnnxModel):
            def chunks(self):
                yield next(super().chunks())
                print("half way")
                time.sleep(100)
        executor.get_or_create_primitive(Stalling({str(file)!r}))
    """
    offering = []

    class Offering(OnnxModel):
        def chunks(self):
            offering.append(self)
            return super().chunks()

    def race(address):
        with deviced.connect(address) as client:
            executor = client.get_or_create_executor("cpu:0")
            loaded = executor.get_or_create_primitive(Offering(file))
            y = executor.create_stream().run(loaded, X[:1])["y"]
            return loaded.cache_status, np.asarray(y)[0, :9].tolist()

    with serving(state_dir=state) as (client, _), concurrent.futures.ThreadPoolExecutor(32) as pool:
        with started(*script(client.address, stalling)):
            wait_until(lambda: list(state.glob("models/*draft-*")))
            racers = [pool.submit(race, client.address) for _ in range(32)]
            wait_until(lambda: len(offering) == 32)
        statuses, results = zip(*(each.result() for each in racers), strict=True)
        assert sorted(statuses) == ["hit"] * 31 + ["miss"]
        assert list(results) == [in_process(file, x=X[:1])["y"][0, :9].tolist()] * 32
        assert client.primitive_cache.stats().builds == 1
        assert ["draft" in each.name for each in (state / "models").iterdir()] == [False]


def test_eviction_returns_the_memory_and_a_held_model_is_found_again():
    x = np.ones((300, 4096), "float32")
    with serving(primitive_cache_bytes=100 * MIB) as (client, executor):
        stream = executor.create_stream()
        small = executor.get_or_create_primitive(OnnxModel(dense().SerializeToString()))
        downloaded(stream.run(small, X))
        (process,) = psutil.Process(executor.pid).children()
        before = process.memory_info().rss
        held = executor.get_or_create_primitive(large(0))
        assert 64 * MIB < executor.memory_in_use() < 70 * MIB
        for seed in (1, 2, 3):
            kept = stream.run(executor.get_or_create_primitive(large(seed)), x)["y"][0, 0] + 0
            stream.sync()
            assert 64 * MIB < client.primitive_cache.stats().bytes < 100 * MIB
        builds = client.primitive_cache.stats().builds
        assert not executor.has_primitive(held)
        assert executor.get_or_create_primitive(large(0)).cache_status == "hit"
        assert client.primitive_cache.stats().builds == builds
        del held
        client.primitive_cache.clear()
        wait_until(lambda: process.memory_info().rss < before + 32 * MIB)
        del small
        wait_until(lambda: executor.memory_in_use() == kept.nbytes)
        wait_until(lambda: not process.is_running())


def test_a_model_makes_room_on_its_device_or_is_refused():
    with serving(host_memory=100 * MIB) as (_, executor):
        executor.get_or_create_primitive(large(0))
        held = executor.get_or_create_primitive(large(1))
        with pytest.raises(deviced.ResourceExhausted, match="cannot allocate"):
            executor.get_or_create_primitive(large(2))
        y = executor.create_stream().run(held, np.ones((1, 4096), "float32"))["y"]
        assert y.shape == (1, 4096)


def test_an_update_rolls_out_a_model_and_its_corpus_together():
    with serving(primitive_cache_capacity=0) as (client, executor):
        done, seen = threading.Event(), set()

        def roll_out(version):
            model = executor.get_or_create_primitive(OnnxModel(dense(version).SerializeToString()))
            corpus = in_process(dense(version), x=X)["y"]
            executor.container("search").update({"model": model, "corpus": corpus})
            return corpus.tobytes()

        def serve():
            with deviced.connect(client.address) as own:
                executor = own.get_or_create_executor("cpu:0")
                while not done.is_set():
                    model, corpus = executor.container("search").get_many("model", "corpus")
                    with executor.create_stream() as stream:
                        assert_same(
                            found := np.asarray(stream.run(model, X)["y"]), np.asarray(corpus)
                        )
                    seen.add(found.tobytes())

        roll_out(0)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            workers = [pool.submit(serve) for _ in range(4)]
            try:
                for version in (0, 1, 2, 1, 0, 3):
                    seen.clear()
                    wait_until(lambda new=roll_out(version): new in seen)  # noqa: B008
            finally:
                done.set()
        assert [each.exception() for each in workers] == [None] * 4
        wait_until(lambda: executor.memory_in_use() < 2 * MIB)


def test_after_a_restart_the_disk_saves_the_upload(tmp_path):
    def load(model):
        with serving(state_dir=tmp_path / "state") as (_, executor):
            loaded = executor.get_or_create_primitive(model)
            assert_same(
                downloaded(executor.create_stream().run(loaded, X)), in_process(dense(), x=X)
            )
            return loaded.cache_status

    model = OnnxModel(file := saved(dense(), tmp_path / "model.onnx", save_as_external_data=True))
    assert load(model) == "miss"
    (stored,) = [x for x in tmp_path.glob("state/models/*/*") if x.suffix != ".onnx"]
    stored.write_bytes(bytes(stored.stat().st_size))
    assert load(model) == "miss"
    file.unlink()
    assert load(model) == "disk"


def test_the_stored_models_keep_within_their_bound(tmp_path):
    models = [OnnxModel(dense(seed, 4, 1000).SerializeToString()) for seed in range(4)]
    own = saved(dense(), tmp_path / "models" / "mine" / "model.onnx")
    flags = {"state_dir": tmp_path, "model_cache_bytes": models[0].nbytes * 5 // 2}
    with serving(**flags, primitive_cache_capacity=0) as (_, executor):

        def statuses(*order):
            for number in order:
                yield executor.get_or_create_primitive(models[number]).cache_status
                wait_until(lambda: executor.memory_in_use() == 0)

        assert list(statuses(0, 1, 0, 2, 0, 1)) == ["miss", "miss", "disk", "miss", "disk", "miss"]
        assert len(list((tmp_path / "models").iterdir())) == 3
        assert own.exists()
        with pytest.raises(deviced.InvalidArgument):
            executor.get_or_create_primitive(OnnxModel(b"x" * 2 * models[0].nbytes))
        assert list(statuses(0, 1)) == ["disk", "disk"]


def test_a_state_directory_that_cannot_be_written_costs_only_the_keeping(tmp_path):
    (tmp_path / "models").write_text("in the way")
    with serving(state_dir=tmp_path) as (_, executor):
        model = executor.get_or_create_primitive(OnnxModel(dense().SerializeToString()))
        assert_same(downloaded(executor.create_stream().run(model, X)), in_process(dense(), x=X))


def test_the_config_file_s_models_load_whenever_their_executor_opens(tmp_path):
    saved(dense(), tmp_path / "files" / "dense.onnx")
    (tmp_path / "broken.onnx").write_text("broken")
    (config := tmp_path / "deviced.toml").write_text(
        '\ufeffhost-devices = 2\r\n[[models]]\r\npath = "broken.onnx"\r\n'
        '[[models]]\r\npath = "files/dense.onnx"\r\ncontainer = "models"\r\n'
    )
    with serving(config=config) as (client, executor):
        for _ in range(2):
            model = executor.container("models").get("dense")
            assert_same(
                downloaded(executor.create_stream().run(model, X)), in_process(dense(), x=X)
            )
            executor.close()
            executor = client.get_or_create_executor("cpu:0")
        assert client.get_or_create_executor("cpu:1").container("models").keys() == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("host_device = 2", "host_device.*is it host_devices"),
        ("host_devices = 'two'", "host.devices.*two"),
        ("[[models]]\nname = 'x'", "a model has a path"),
        ("[[models]]\npath = 'absent.onnx'", "there is no model at .*absent.onnx"),
        ("[[models]]\npath = 'deviced.toml'\ndevice = 'gpu:7'", "(?i)gpu:7"),
        ("[models]\npath = 'a'", r"\[\[models\]\]"),
        ("[[models]]\npath = 'deviced.toml'\nname = '_x'", "not a resource name"),
        ("[[models]]\npath = 'deviced.toml'\n" * 2, "two models are named 'deviced'"),
        ("quota_lease_time = '5 fortnights'", "quota_lease_time.*not a duration"),
        ("quota_memory = '8 GiBs'", "quota_memory.*not a size"),
        ("= 1", "deviced.toml.*line 1"),
    ],
)
def test_a_bad_config_file_is_refused_by_name(tmp_path, text, message):
    (config := tmp_path / "deviced.toml").write_text(text)
    with pytest.raises(deviced.Unavailable, match=message) as raised, serving(config=config):
        pass
    assert "Traceback" not in str(raised.value)


def test_work_that_is_short_of_memory_waits_for_it_and_evicts_cached_models():
    text = "negate (float[n] x) => (float[n] y) { y = Neg(x) }"
    with serving(host_memory=64 * MIB) as (client, executor):
        negate = executor.get_or_create_primitive(OnnxModel(parsed(text).SerializeToString()))
        for seed in range(3):
            executor.get_or_create_primitive(OnnxModel(dense(seed, 4096, 1200).SerializeToString()))
        x = executor.create_stream().run(negate, np.ones(2 * MIB, "float32"))["y"]
        streams = [executor.create_stream() for _ in range(24)]
        negated = [
            (s, s.run(negate, x)["y"] if n % 2 else s.run("negative", x))
            for n, s in enumerate(streams)
        ]
        sums = [stream.run("sum", y) for stream, y in negated]
        del negated
        assert downloaded(sums) == [2 * MIB] * 24
        assert client.primitive_cache.stats().evictions >= 3
