"""Chunked transfers over TCP."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import deviced
from support.processes import run, script

MIB = 1 << 20


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEVICED_TOKEN", "secret")
        with deviced.local_server(listen="127.0.0.1:0", admin_token="secret") as address:
            yield address


def peak_mib(status):
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_transfer_that_is_half_done_holds_up_no_other_work(executor, stream, direction):
    values = np.arange(8 * MIB)
    begun, resume = threading.Event(), threading.Event()

    def stall(_):
        begun.set()
        resume.wait()

    def transfer():
        array = stream.upload(values, progress=stall if direction == "up" else None)
        return stream.download(array, progress=stall if direction == "down" else None)

    with ThreadPoolExecutor() as pool:
        transferring = pool.submit(transfer)
        try:
            begun.wait()
            other = executor.create_stream()
            assert other.download(other.run("sum", np.ones(MIB)), timeout=30) == MIB
        finally:
            resume.set()
        np.testing.assert_array_equal(transferring.result(), values)


def test_neither_side_holds_more_than_some_chunks(address, client):
    code = """
        one = np.ones(1, np.uint8)
        out = np.zeros(400 << 20, np.uint8)
        stream.download(stream.upload(np.broadcast_to(one, out.shape)), out=out)
        print(out.min(), open("/proc/self/status").read())
    """
    printed = run(*script(address, code)).stdout
    assert printed.startswith("1 ")
    assert peak_mib(printed) < 400 + 250
    assert peak_mib(Path(f"/proc/{client.server_info().pid}/status").read_text()) < 250
