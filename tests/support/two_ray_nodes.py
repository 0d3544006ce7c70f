"""A real Ray cluster of two nodes, on which the manual's example runs too."""

import os
import signal

import numpy as np
import psutil
import ray
from ray.cluster_utils import Cluster

import deviced.ray
from support.models import dense, in_process
from support.pages import blocks
from support.processes import is_gone, wait_until

X = np.ones((2, 4), "float32")
MODEL = dense().SerializeToString()


@ray.remote
def infer():
    client = deviced.ray.connect()
    executor = client.get_or_create_executor("cpu:0")
    with executor.create_stream() as stream:
        y = stream.run(executor.get_or_create_primitive(deviced.OnnxModel(MODEL)), X)["y"]
        return client.address[:5], client.server_info().task_name, np.asarray(y).tolist()


def on_each_node():
    answers = ray.get([infer.options(resources={x: 0.1}).remote() for x in "ab" * 4])
    assert {(scheme, str(y)) for scheme, _, y in answers} == {
        ("unix:", str(in_process(dense(), x=X)["y"].tolist()))
    }
    tasks = [task for _, task, _ in answers]
    assert tasks == tasks[:2] * 4
    return sorted(tasks[:2])


nodes = Cluster()
for label in "ab":
    nodes.add_node(
        num_cpus=2, resources={label: 1}, object_store_memory=80 << 20, include_dashboard=False
    )
ray.init(nodes.address)
with deviced.ray.start(host_memory="1GiB") as cluster:
    assert on_each_node() == [f"/job:ray/replica:0/task:{n}" for n in (0, 1)]
    clients = list(map(cluster.client, cluster.tasks))
    assert (
        sum(x.primitive_cache.stats().builds + x.primitive_cache.stats().disk_hits for x in clients)
        == 2
    )
    os.kill(doomed := clients[0].server_info().pid, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(doomed))  # A zombie may still have its sockets.
    assert len(on_each_node()) == len(cluster.list_devices()) == 2
    pids = [each.server_info().pid for each in clients]
wait_until(lambda: all(map(is_gone, pids)))
ray.shutdown()

os.environ["RAY_ADDRESS"] = nodes.address
exec(blocks("docs/clusters.md", "python")[1], {"__name__": "__main__"})
ray.shutdown()
nodes.shutdown()
