"""Compiled graphs outlive their server, and nothing on the disk can make a result wrong."""

import contextlib
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import deviced
from support.oracle import assert_same
from support.processes import BIN, run

X = np.linspace(1, 2, 12).reshape(3, 4)


def function(x, offset):
    return np.sort(np.sqrt(x + offset) * X).sum(1, keepdims=True) + x


@contextlib.contextmanager
def server(state, **flags):
    """Yields a function that builds a graph, checks its result, and returns its cache status."""
    with deviced.local_server(state_dir=state, **flags) as at, deviced.connect(at) as client:
        executor = client.get_or_create_executor("cpu:0")

        def status(offset=0):
            primitive = executor.get_or_create_primitive(deviced.trace(function, X, offset=offset))
            result = executor.create_stream().run(primitive, X)
            assert_same(np.asarray(result), function(X, offset), rtol=1e-14)
            return primitive.cache_status

        status.cache, status.pid = client.primitive_cache, executor.pid
        yield status


def entries(state):
    return sorted((state / "compiled").iterdir(), key=os.path.getmtime)


def test_after_a_restart_nothing_is_compiled(tmp_path):
    with server(tmp_path) as status:
        assert [status(), status(), status(1)] == ["miss", "hit", "miss"]
    with server(tmp_path) as status:
        assert [status(1), status(), status()] == ["disk", "disk", "hit"]
        assert (status.cache.stats().builds, status.cache.stats().disk_hits) == (0, 2)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_another_kind_of_device_has_entries_of_its_own(tmp_path):
    for devices in (1, 2):
        with server(tmp_path, host_devices=devices) as status:
            assert status() == "miss"


def test_a_damaged_or_foreign_entry_is_a_miss_and_is_mended(tmp_path):
    with server(tmp_path) as status:
        status(1), status()
        other, entry = entries(tmp_path)
        whole = entry.read_bytes()
        flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
        for damaged in (b"", whole[:20], whole[:-1], whole + b"0", flipped, other.read_bytes()):
            entry.write_bytes(damaged)
            for expected in ("miss", "disk"):
                status.cache.clear()
                assert status() == expected


def test_the_bound_holds_and_the_least_recently_used_go(tmp_path):
    with server(tmp_path, disk_cache_bytes=40_000, primitive_cache_capacity=0) as status:
        status()
        (tmp_path / "compiled/abandoned draft").write_bytes(bytes(1000))
        for offset in range(1, 25):
            assert (status(offset), status()) == ("miss", "disk")
            assert sum(each.stat().st_size for each in entries(tmp_path)) <= 40_000
        assert (status(24), status(1)) == ("disk", "miss")
        assert not (tmp_path / "compiled/abandoned draft").exists()


def test_a_full_or_missing_disk_costs_only_the_caching(tmp_path, capfd):
    with server(tmp_path, primitive_cache_capacity=0) as status:
        limits = resource.prlimit(status.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(status.pid, resource.RLIMIT_FSIZE, (1000, limits[1]))
        assert (status(), status(), entries(tmp_path)) == ("miss", "miss", [])
        resource.prlimit(status.pid, resource.RLIMIT_FSIZE, limits)
        shutil.rmtree(tmp_path / "compiled")
        assert (status(), status()) == ("miss", "disk")
    (tmp_path / "file").touch()
    with server(tmp_path / "file/state") as status:
        assert status() == "miss"
    log = capfd.readouterr().err
    assert (log.count("are not being kept"), log.count("/state/compiled cause=")) == (1, 1)


def test_servers_share_a_directory(tmp_path):
    flags = {"primitive_cache_capacity": 0}
    with server(tmp_path, **flags) as first, server(tmp_path, **flags) as second:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda status: list(map(status, range(20))), [first, second]))
        assert {status(offset) for status in (first, second) for offset in range(20)} == {"disk"}
    assert len(entries(tmp_path)) == 20


@pytest.mark.parametrize("name", [".", "compiled"])
def test_a_directory_that_others_can_write_is_refused(tmp_path, short_dir, name):
    (tmp_path / "compiled").mkdir()
    (tmp_path / name).chmod(0o777)
    done = run(BIN / "deviced-server", "--state-dir", tmp_path, "--listen", f"unix:{short_dir}/s")
    assert done.returncode == 1
    assert "others can write to" in done.stderr
