"""A server on each node of a Ray cluster, so that a node's tasks share one warm model or kernel.

with deviced.ray.start() as cluster:    # In the driver.
    ...
deviced.ray.connect()                   # In any of its tasks: this node's server.
"""

import contextlib
import functools
import os
import secrets
import socket
import threading
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deviced.common.address import UnixAddress, default_address
from deviced.common.errors import DeadlineExceeded
from deviced.local import local_server
from deviced.objects import client
from deviced.objects.cluster import Cluster, connect_cluster
from deviced.session import deadline

JOB = "ray"

_RESTART_SECONDS = 10
# Ray would hide the cards from an actor that reserves none.
_SEES_EVERY_CARD = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


def start(**flags: object) -> Cluster:
    """Starts a server on each live node, with `local_server`'s flags. Ray restarts one that dies.

    They end when the result is closed, or with the driver.
    """
    nodes = sorted(each["NodeID"] for each in ray.nodes() if each["Alive"])
    places = [
        {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(each, soft=False)}
        for each in nodes
    ]
    addresses = _results([ray.remote(_free_address).options(**each).remote() for each in places])
    token, keeper = secrets.token_urlsafe(32), ray.remote(_Keeper)
    with contextlib.ExitStack() as stopping:
        keepers = []
        for task, (place, address) in enumerate(zip(places, addresses, strict=True)):
            options = keeper.options(**place, max_restarts=-1, runtime_env=_SEES_EVERY_CARD)
            keepers.append(options.remote(address, token, {**flags, "job": JOB, "task": task}))
            stopping.callback(ray.kill, keepers[-1])
        trusted = dict(zip(addresses, _results([x.ca.remote() for x in keepers]), strict=True))
        cluster = connect_cluster({JOB: addresses}, token=token, ca=trusted)
        cluster.on_close.push(stopping.pop_all())
    return cluster


@functools.cache
def connect() -> client.Client:
    """Returns this process's client of its own node's server. Do not close it."""
    return client.connect(_socket(), name=f"ray worker {os.getpid()}", wait=_RESTART_SECONDS)


class _Keeper:
    def __init__(self, address: str, token: str, flags: dict[str, Any]) -> None:
        # The usual state directory, so that a restart keeps its certificate and its models.
        usual = {"listen": [_socket(), address], "state_dir": None}
        self._server = local_server(admin_token=token, **usual | flags)
        with client.connect(self._server.__enter__()) as own:
            self._info = own.server_info()
        threading.Thread(target=self._end_with_server, daemon=True).start()

    def ca(self) -> str:
        return self._info.ca

    def _end_with_server(self) -> None:
        os.waitpid(self._info.pid, 0)
        os._exit(1)


def _results(references: list[Any]) -> list[str]:
    try:
        return list(ray.get(references, timeout=deadline.left()))
    except ray.exceptions.GetTimeoutError:
        raise DeadlineExceeded("the time ran out while Ray was starting the servers") from None


def _free_address() -> str:
    with socket.create_server((host := ray.util.get_node_ip_address(), 0)) as free:
        return f"{host}:{free.getsockname()[1]}"


def _socket() -> str:
    private, context = default_address(), ray.get_runtime_context()
    assert isinstance(private, UnixAddress)
    return f"unix:{private.path.parent}/ray-{context.get_node_id()[:12]}-{context.get_job_id()}"
