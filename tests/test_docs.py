"""The manual's code runs, and its lists are complete."""

import json
import math
import re
import shutil
import sys

import numpy as np
import pytest

import deviced
from deviced.common.ops import OPS
from deviced.habits.functions import FUNCTIONS
from support.devices import open_executor
from support.models import from_the_hub, in_process
from support.pages import blocks, page
from support.processes import BIN, run
from support.raw import upload


@pytest.mark.parametrize("name", ["README.md", "docs/api.md", "docs/numpy.md"])
def test_the_python_examples_run(own_address, lane, name):
    examples = [each for each in blocks(name, "python") if lane == "on" or ".view" not in each]
    examples = [each for each in examples if "OnnxModel" not in each]
    program = "\n".join(examples)
    done = run(sys.executable, "-W", "error", "-c", program, env={"DEVICED_ADDRESS": own_address})
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout


def test_the_examples_with_a_model_run(tmp_path):
    (tmp_path / "model.onnx").symlink_to(file := from_the_hub("onnx/model.onnx"))
    np.save(tmp_path / "corpus.npy", corpus := np.random.default_rng(0).standard_normal((50, 384)))
    program = (
        *blocks("docs/models.md", "python"),
        blocks("README.md", "python")[0],
        "print(search(inputs))",
    )
    with deviced.local_server() as address:
        environment = {"DEVICED_ADDRESS": address}
        done = run(
            sys.executable, "-W", "error", "-c", "\n".join(program), env=environment, cwd=tmp_path
        )
    ids = np.array([[101, 7592, 2088, 102]])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    query = in_process(file, **inputs)["last_hidden_state"][0].mean(axis=0)
    shown = f"int64[batch_size,sequence_length]\n{np.argsort(-corpus @ query)[:3]}\n"
    assert (done.stdout, done.stderr) == (shown, "")


def test_the_source_kernel_runs(request, machine):
    open_executor(request.config, machine, "opencl:0")
    (program,) = blocks("docs/accelerators.md", "python")
    done = run(
        sys.executable, "-W", "error", "-c", program, env={"DEVICED_ADDRESS": machine.address}
    )
    assert (done.stdout, done.stderr) == ("scaling by 2.0\n3072.0\n", "")


@pytest.mark.skipif(not all(map(shutil.which, ["grpcurl", "jq"])), reason="needs grpcurl and jq")
def test_the_grpcurl_session_prints_what_it_shows(address):
    (session,) = blocks("docs/protocol.md", "console")
    lines = session.splitlines(keepends=True)
    typed = "".join(line[2:] for line in lines if line.startswith(("$ ", "> ")))
    shown = "".join(line for line in lines if not line.startswith(("$ ", "> ")))
    done = run("bash", "-ec", typed, env={"DEVICED_ADDRESS": address.replace("unix:", "unix://")})
    assert (done.stdout, done.stderr) == (shown, "")


def test_every_op_is_listed():
    assert set(OPS) <= set(re.findall(r"`(\w+)`", page("docs/ops.md")))


def test_every_numpy_function_is_listed():
    assert deviced.Array  # Its import fills the table.
    listed = re.findall(r"`(?:linalg\.)?(\w+)`", page("docs/numpy.md"))
    assert [each.__name__ for each in FUNCTIONS if each.__name__ not in listed] == []


async def test_the_graph_in_json_runs(raw):
    (text,) = blocks("docs/protocol.md", "json")
    command = {"inputs": [2], "scalars": [{"float_value": 0.5}], "outputs": [3]}
    commands = upload(1, 2, [0, 2]), {"stream": 1, "run": command}
    await raw.enqueue(*commands, descriptors=[json.loads(text)])
    assert (await raw.read(3)).tolist() == pytest.approx([1, math.e])


def test_every_limit_is_listed_with_its_value(client):
    rows = re.findall(r"\| `(max_\w+)` \| ([\d,]+) \|", page("docs/protocol.md"))
    assert {
        name: int(value.replace(",", "")) for name, value in rows
    } == client.server_info().limits


def test_every_setting_is_listed():
    flags = re.findall(r"\[(--[\w-]+) ", run(BIN / "deviced-server", "--help").stdout)
    assert len(flags) > 10
    manual = page("docs/server.md") + page("docs/operating.md")
    assert [each for each in flags if f"`{each}`" not in manual] == []
