import importlib.util
import re
import shutil
import sys

import pytest

from support.processes import ROOT, run


def test_the_demo_shares_one_executor_one_graph_and_the_weights():
    done = run(sys.executable, ROOT / "examples/digits.py")
    assert done.returncode == 0, done.stderr
    assert "1 opened" in done.stdout
    assert "1 distinct, 1 compiled" in done.stdout
    assert re.search(r"by 1 client, ([\d,]+) bytes in the container, \1 bytes on the", done.stdout)


def test_the_generated_stubs_are_enough(address):
    done = run(sys.executable, "-X", "importtime", ROOT / "examples/stubs_only.py", address)
    assert done.stdout.endswith("CPU:0 [2, 2] (7.0, 10.0, 15.0, 22.0)\n")
    assert "deviced.common" not in done.stderr


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch, a large download")
def test_pytorch_workers_use_views_as_weights():
    done = run(sys.executable, ROOT / "examples/torch_workers.py")
    assert (
        done.stdout
        == "3 workers agree with the original module, and share 4,268,048 bytes of weights\n"
    ), done.stderr


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node and npm")
def test_a_node_client_needs_only_the_protos(team, tmp_path):
    for folder in ("protos", "examples/node"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("node_modules")
        )
    installed = run("npm", "install", "--no-audit", cwd=(folder := tmp_path / "examples/node"))
    assert installed.returncode == 0, installed.stderr
    token = {"DEVICED_TOKEN": team.operator.tokens.create("node")}
    for address in (team.operator.address, team.tcp_address):
        done = run("node", "matmul.js", address, cwd=folder, env=token)
        assert done.stdout.endswith("CPU:0 2x2 7 10 15 22\n"), done.stderr
    assert run("node", "matmul.js", address, "gpu:9", cwd=folder, env=token).stderr.startswith(
        "UNKNOWN_DEVICE "
    )
