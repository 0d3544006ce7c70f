"""Builds the Dockerfile with buildah, starts the image, and uses it over TLS."""

import json
import os
import shutil
import signal
import ssl
from pathlib import Path

import psutil
import pytest

from support.pages import blocks
from support.processes import BIN, ROOT, run, started

pytestmark = [
    pytest.mark.image,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(os.geteuid() != 0, reason="building an image without an engine needs root"),
    pytest.mark.skipif(not shutil.which("buildah"), reason="buildah is not installed"),
]


def checked(*command):
    done = run(*command, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


@pytest.fixture
def buildah(tmp_path):
    store = tmp_path / "store"
    yield ["buildah", "--storage-driver", "vfs", "--root", store, "--runroot", tmp_path / "run"]
    shutil.rmtree(store, ignore_errors=True)


@pytest.fixture
def base_image(buildah):
    """BASE_IMAGE, or else Debian with Python, made here so that no image registry is needed."""
    if "BASE_IMAGE" in os.environ:
        return os.environ["BASE_IMAGE"]
    if not shutil.which("debootstrap"):
        pytest.skip("debootstrap is not installed, and BASE_IMAGE is not set")
    container = checked(*buildah, "from", "scratch")
    root = Path(checked(*buildah, "mount", container))
    checked("debootstrap", "--variant=minbase", "--include=python3-venv", "bookworm", root)
    # pip must trust whatever this machine trusts.
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/host-ca.pem")
    path = "PATH=/usr/local/bin:/usr/sbin:/usr/bin"
    checked(*buildah, "config", "--env", "PIP_CERT=/etc/host-ca.pem", "--env", path, container)
    checked(*buildah, "commit", "--rm", container, "deviced-base")
    return "deviced-base"


def test_the_image_serves_a_tcp_client(buildah, base_image):
    build = ["build", "--isolation", "chroot", "--format", "docker", "--tag", "deviced"]
    checked(*buildah, *build, "--build-arg", f"BASE_IMAGE={base_image}", ROOT)
    config = json.loads(checked(*buildah, "inspect", "--type=image", "deviced"))["Docker"]["config"]
    container = checked(*buildah, "from", "deviced")
    inside = [*buildah, "run", "--isolation", "chroot", container, "--"]
    health_check = [*inside, *config["Healthcheck"]["Test"][1:]]
    assert "no deviced server" in run(*health_check).stderr

    with started(*inside, *config["Entrypoint"], "--listen", "0.0.0.0:0") as running:
        (server,) = [
            each
            for each in psutil.Process(running.pid).children(recursive=True)
            if each.name() == "deviced-server"
        ]
        try:
            assert server.uids().real == 10001
            assert "device:CPU:0" in checked(*health_check)
            exports = checked(
                *inside, "deviced", "token", "create", "laptop", "--host", "127.0.0.1"
            )
            first_use = blocks("docs/operating.md", "sh")[0].splitlines()[-1]
            assert checked("bash", "-c", f"{exports}; {BIN}/{first_use}") == "[11 12]"
        finally:
            server.send_signal(signal.SIGTERM)
        assert running.wait(30) == 0
