import contextlib
import importlib.util
import sys

import numpy as np
import pytest

import deviced
from support.namespaces import needs_namespaces, run_apart
from support.oracle import assert_same
from support.pages import blocks
from support.processes import run
from support.work import fail


@pytest.fixture(scope="module")
def spec():
    def server(job, task, **flags):
        return stack.enter_context(deviced.local_server(job=job, task=task, **flags))

    with contextlib.ExitStack() as stack:
        yield {
            "worker": [server("worker", 0), server("worker", 1)],
            "ps": {3: server("ps", 3, host_devices=2)},
        }


@pytest.fixture
def cluster(spec):
    with deviced.connect_cluster(spec) as cluster:
        yield cluster


def test_names_and_patterns_span_the_servers(cluster):
    def names(pattern):
        return [each.name.replace("/replica:0", "") for each in cluster.list_devices(pattern)]

    assert len(names("")) == 4
    assert names("/job:worker") == [f"/job:worker/task:{n}/device:CPU:0" for n in (0, 1)]
    assert (names("/job:absent"), names("gpu:*"), cluster.unreachable()) == ([], [], {})
    assert cluster.lookup_device(" cpu:1") == cluster.client("/job:ps").lookup_device("cpu:1")
    with pytest.raises(
        deviced.InvalidArgument, match=r"'cpu:0' is ambiguous.*job:ps.*task:0.*task:1"
    ):
        cluster.lookup_device("cpu:0")
    with pytest.raises(deviced.NotFound, match="no device of /job:worker/task:0"):
        cluster.get_or_create_executor("/task:7/cpu:0")


def test_reprs_name_the_task(cluster):
    executor = cluster.get_or_create_executor("/task:1/cpu:0")
    stream = executor.create_stream()
    for each in (executor, executor.container(), stream, stream.upload(1), stream.record()):
        assert " on /job:worker/task:1/device:CPU:0" in repr(each)


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (1_300_001,)])
def test_arrays_are_copied_between_servers(cluster, shape):
    first, second = (
        cluster.get_or_create_executor(f"/task:{n}/cpu:0").create_stream() for n in (0, 3)
    )
    values = np.random.default_rng(0).random(shape)
    assert_same(np.asarray(second.copy_from(first.run("negative", values))), -values)
    with pytest.raises(deviced.InvalidArgument, match="out of bounds"):
        second.copy_from(fail(first))


def test_a_copy_takes_bounded_memory(spec):
    code = f"""if True:
        import resource, deviced, numpy as np
        cluster = deviced.connect_cluster({spec!r})
        executors = map(cluster.get_or_create_executor, ["/task:0/cpu:0", "/task:1/cpu:0"])
        first, second = (each.create_stream() for each in executors)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        total = np.asarray(second.copy_from(first.run("ones", shape=1 << 26)).sum())
        print(total, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 128 << 10)
    """
    assert run(sys.executable, "-c", code).stdout == f"{2.0**26} True\n"


async def test_under_asyncio(spec):
    async with deviced.aio.connect_cluster(spec) as cluster:
        assert len(await cluster.list_devices()) == 4
        first, second = [
            (await cluster.get_or_create_executor(f"/task:{n}/cpu:0")).create_stream()
            for n in (0, 1)
        ]
        copy = second.copy_from(first.run("arange", stop=1_000_000))
        assert_same(await second.download(copy), np.arange(1_000_000))
        with pytest.raises(deviced.Cancelled, match=r"given up.*out of bounds"):
            await second.download(second.copy_from(fail(first)))


def test_a_dead_server_costs_only_its_own_devices(spec, short_dir):
    spec = {"ps": spec["ps"], "worker": [f"unix:{short_dir}/s"]}
    with deviced.connect_cluster(spec, answer_timeout=2) as cluster:
        assert len(cluster.list_devices()) == 2
        with pytest.raises(deviced.InvalidArgument, match="may be ambiguous"):
            cluster.lookup_device("cpu:0")
        for attempt in (cluster.list_devices, cluster.lookup_device, cluster.client):
            with pytest.raises(deviced.Unavailable, match=f"/job:worker/task:0: .*{short_dir}"):
                attempt("/job:worker")
        with deviced.local_server(listen=spec["worker"], job="worker"):
            assert len(cluster.list_devices()) == 3
        assert cluster.lookup_device("cpu:1").name.startswith("/job:ps")
        with pytest.raises(deviced.InvalidArgument, match="ambiguous"):
            cluster.lookup_device("cpu:0")


def test_a_wrong_spec_is_refused(spec):
    for wrong in (
        {},
        ["a:1"],
        {"worker": "a:1"},
        {"worker": ["a"]},
        {"my-job": ["a:1"]},
        {"worker": {-1: "a:1"}},
    ):
        with pytest.raises(deviced.InvalidArgument):
            deviced.connect_cluster(wrong)
    with pytest.raises(TypeError, match="tokens"):
        deviced.connect_cluster(spec, tokens="secret")
    with (
        deviced.connect_cluster({"worker": spec["worker"][::-1]}) as cluster,
        pytest.raises(deviced.FailedPrecondition, match="start it with --job worker --task 0"),
    ):
        cluster.list_devices()


def test_the_manual_s_example_runs(spec):
    program = blocks("docs/clusters.md", "python")[0].replace(
        '["a.example:7411", "b.example:7411"]', repr(spec["worker"])
    )
    assert run(sys.executable, "-c", program).stdout.endswith("task:1/device:CPU:0']\n[1 2 3]\n")


@needs_namespaces
def test_three_machines_of_which_one_is_cut_off_and_brought_back():
    assert run_apart("three_machines.py") == "3 devices\n"


@needs_namespaces
@pytest.mark.timeout(300)
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray, a large download")
def test_a_server_on_each_ray_node(short_dir):
    printed = run_apart("two_ray_nodes.py", RAY_USAGE_STATS_ENABLED="0", TMPDIR=str(short_dir))
    assert "[1.0, 1.0, 1.0, 1.0]" in printed
