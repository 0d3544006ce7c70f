"""The files under deploy/ are valid, and a real server takes what they give it."""

import configparser
import grp
import os
import shlex

import kubernetes_validate
import pytest
import yaml

import deviced
from support.pages import page
from support.processes import BIN, run, server_process
from support.tls import make_certificates


def on_loopback(text):
    for port in (7411, 9411):
        text = text.replace(f"0.0.0.0:{port}", "127.0.0.1:0").replace(
            f"127.0.0.1:{port}", "127.0.0.1:0"
        )
    return text


def test_the_manifests_fit_the_api_s_schemas():
    manifests = list(yaml.safe_load_all(page("deploy/kubernetes/deviced.yaml")))
    version = kubernetes_validate.utils.latest_version()
    for each in manifests:
        kubernetes_validate.validate(each, version, strict=True)
    manifests[1]["spec"]["replica"] = 2
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifests[1], version, strict=True)


def test_a_pod_s_server_passes_its_probes_with_tls_on(short_dir):
    _, stateful_set = yaml.safe_load_all(on_loopback(page("deploy/kubernetes/deviced.yaml")))
    (container,) = stateful_set["spec"]["template"]["spec"]["containers"]
    ca, cert, key = make_certificates(short_dir)
    flags = [
        x.replace("/tls/tls.crt", str(cert)).replace("/tls/tls.key", str(key))
        for x in container["args"]
    ]
    environment = dict(
        zip((each["name"] for each in container["env"]), ["1", "secret"], strict=True)
    )
    with server_process("--listen", short_dir / "s", *flags, env=environment) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            program, *arguments = container[probe]["exec"]["command"]
            assert (
                run(BIN / program, *arguments, env={"DEVICED_ADDRESS": server.address}).returncode
                == 0
            )
        address = server.stdout.readline().split()[-1]
        with deviced.connect_cluster({"worker": {1: address}}, token="secret", ca=ca) as cluster:
            assert (
                cluster.lookup_device("cpu:0").name == "/job:worker/replica:0/task:1/device:CPU:0"
            )


def test_compose_s_command_serves(short_dir):
    command = yaml.safe_load(on_loopback(page("deploy/compose.yaml")))["services"]["deviced"][
        "command"
    ]
    with server_process("--listen", short_dir / "s", *command) as server:
        assert (
            deviced.connect(server.address).server_info().metrics_address.startswith("127.0.0.1:")
        )


def test_the_unit_s_command_and_config_serve(short_dir):
    (unit := configparser.ConfigParser()).read_string(page("deploy/deviced.service"))
    _, flag, path = shlex.split(unit["Service"]["ExecStart"])
    config = on_loopback(page(f"deploy/{os.path.basename(path)}"))
    for theirs in (
        f"/run/{unit['Service']['RuntimeDirectory']}",
        f"/var/lib/{unit['Service']['StateDirectory']}",
    ):
        assert theirs in config
        config = config.replace(theirs, str(short_dir))
    (short_dir / "c.toml").write_text(
        config.replace('"deviced"', f'"{grp.getgrgid(os.getgid()).gr_name}"')
    )
    with server_process(flag, short_dir / "c.toml") as server:
        assert deviced.connect(server.address).identity().name == "owner"
