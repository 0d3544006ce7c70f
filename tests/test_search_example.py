import concurrent.futures
import contextlib
import json
import os
import signal
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import numpy as np
import pytest
from tokenizers import Padding, Tokenizer

import deviced
from support.models import from_the_hub, in_process
from support.processes import BIN, ROOT, wait_until

QUERY = "my bike has a flat tyre"
SENTENCES = (ROOT / "examples/sentences.txt").read_text().splitlines()


@pytest.fixture(scope="module")
def scores():
    """From ONNX Runtime and NumPy, here."""
    tokenizer = Tokenizer.from_file(from_the_hub("tokenizer.json")).compile()
    encoded = tokenizer.encode_batch([QUERY, *SENTENCES], padding=Padding())
    ids, mask = np.array([(each.ids, each.attention_mask) for each in encoded]).swapaxes(0, 1)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
    hidden = in_process(from_the_hub("onnx/model.onnx"), **inputs)["last_hidden_state"]
    means = np.array(
        [rows[used == 1].mean(axis=0) for rows, used in zip(hidden, mask, strict=True)]
    )
    query, *others = means / np.linalg.norm(means, axis=1)[:, None]
    return dict(zip(SENTENCES, np.dot(others, query), strict=True))


@pytest.fixture(params=[[], ["--preload"]], ids=["plain", "preload"])
def site(request, scores, monkeypatch, short_dir):
    """Yields a client of the device's server, and functions to ask the site and restart that."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(**fields):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/?{urllib.parse.urlencode(fields)}"
        try:
            response = direct.open(url, timeout=100)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, json.load(response)

    flags = {"listen": f"{short_dir}/s", "state_dir": short_dir / "state"}
    with contextlib.ExitStack() as server, socket.create_server(("127.0.0.1", 0)) as listener:
        address = server.enter_context(deviced.local_server(**flags))

        def restart():
            server.close()
            server.enter_context(deviced.local_server(**flags))

        monkeypatch.setenv("DEVICED_ADDRESS", address)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # `scores` has fetched the files.
        options = ["--workers=8", f"--bind=fd://{listener.fileno()}", *request.param]
        command = [BIN / "gunicorn", *options, f"--chdir={ROOT}/examples", "search:app"]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as gunicorn:
            try:
                with deviced.connect(address) as client:
                    yield client, get, restart
            finally:
                gunicorn.terminate()


def test_eight_workers_share_a_model_and_ride_out_a_crash_and_a_restart(site, scores):
    (client, get, restart), workers = site, set()
    expected = sorted(scores, key=scores.get, reverse=True)[:3]
    assert expected[0].startswith("Patch the inner tube")

    def ask(turn):
        status, body = get(q=QUERY, k=3 if turn % 4 else 1000)
        workers.add(body["worker"])
        if turn % 4:
            assert [each["sentence"] for each in body["found"]] == expected
            found = [each["score"] for each in body["found"]]
            assert found == pytest.approx([scores[each] for each in expected], abs=1e-5)
        else:
            assert (status, "top_k" in body["error"]) == (400, True)

    def kill_executor():
        os.kill(client.get_executor("cpu:0").pid, signal.SIGKILL)
        wait_until(lambda: not client.list_executors())

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        for blow in (lambda: None, kill_executor, restart):
            blow()
            workers.clear()
            wait_until(lambda: list(pool.map(ask, range(32))) and len(workers) == 8)
    assert get(q="word " * 700)[0] == get(q="")[0] == 200
    (container,) = client.list_containers()
    held = client.get_executor("cpu:0").memory_in_use()
    assert 90e6 < held < 95e6
    assert [each.name for each in client.list_clients()].count("search") == 8
    assert len(client.get_executor("cpu:0").container(container.name).keys()) == 2
