"""Three servers, each in a network namespace behind a link of its own. One link is cut."""

import contextlib
import subprocess
import tempfile

import numpy as np
import pytest

import deviced
from support.processes import BIN, started, wait_until


def ip(*words, inside=None):
    enter = ["nsenter", "--net", "--target", str(inside.pid)] if inside else []
    subprocess.run([*enter, "ip", *map(str, words)], check=True)


def machine(stack, number):
    """Returns its address, and its certificate's fingerprint."""
    home = stack.enter_context(tempfile.TemporaryDirectory())
    flags = "--listen", f"{home}/s", "--listen", "0.0.0.0:7411", "--state-dir", home
    command = (
        "unshare",
        "--net",
        BIN / "deviced-server",
        *flags,
        "--job",
        "worker",
        "--task",
        number,
    )
    server = stack.enter_context(started(*command, env={"DEVICED_ADMIN_TOKEN": "secret"}))
    ip("link", "add", f"link{number}", "type", "veth", "peer", "name", "far", "netns", server.pid)
    for device, host, inside in ((f"link{number}", 1, None), ("far", 2, server)):
        ip("address", "add", f"10.0.{number}.{host}/24", "dev", device, inside=inside)
        ip("link", "set", device, "up", inside=inside)
    with deviced.connect(f"{home}/s") as local:
        return f"10.0.{number}.2:7411", local.server_info().ca, server


with contextlib.ExitStack() as stack:
    addresses, fingerprints, servers = zip(
        *(machine(stack, each) for each in range(3)), strict=True
    )
    options = {
        "token": "secret",
        "ca": dict(zip(addresses, fingerprints, strict=True)),
        "answer_timeout": 2,
    }
    cluster = stack.enter_context(deviced.connect_cluster({"worker": addresses}, **options))
    streams = [cluster.get_or_create_executor(f"/task:{n}/cpu:0").create_stream() for n in range(3)]
    values = np.arange(3_000_000)
    kept = streams[1].copy_from(streams[0].upload(values))
    streams[1].sync()

    ip("link", "set", "far", "down", inside=servers[1])
    assert [each.name[:28] for each in cluster.list_devices()] == [
        f"/job:worker/replica:0/task:{n}" for n in (0, 2)
    ]
    assert list(cluster.unreachable()) == ["/job:worker/task:1"]
    with pytest.raises(deviced.Unavailable, match=r"/job:worker/task:1.*10\.0\.1\.2:7411"):
        cluster.get_or_create_executor("/task:1/cpu:0")
    with deviced.connect_cluster({"worker": addresses}, **options) as late:
        assert len(late.list_devices()) == 2
    assert (streams[2].download(streams[2].copy_from(streams[0].upload(values))) == values).all()
    meanwhile = streams[1].run("negative", kept)

    ip("link", "set", "far", "up", inside=servers[1])
    wait_until(lambda: not cluster.unreachable())
    assert (streams[2].download(streams[2].copy_from(meanwhile)) == -values).all()
    print(len(cluster.list_devices()), "devices")
