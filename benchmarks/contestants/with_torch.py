"""PyTorch RPC. Its argument is "same-host", for TensorPipe's own choice of channels, or "tcp"."""

import multiprocessing
import os
import sys
import threading

import torch
from course import ONES, free_port, run
from torch.distributed import rpc

ones = torch.from_numpy(ONES)
state = {"total": ones}
lock = threading.Lock()  # Calls run on a pool of threads.


def add():
    with lock:
        state["total"] = state["total"] + ones


def finish():
    total, state["total"] = state["total"], ones
    return total


def double():
    return ones + ones


def put(tensor):
    state["held"] = tensor


def get():
    return state["held"]


class Contestant:
    def queued(self, count):
        torch.futures.wait_all([rpc.rpc_async("rank1", add) for _ in range(count)])
        return rpc.rpc_sync("rank1", finish).numpy()

    def round_trip(self):
        return rpc.rpc_sync("rank1", double).numpy()

    def upload(self, array):
        rpc.rpc_sync("rank1", put, (torch.from_numpy(array),))

    def download(self):
        return rpc.rpc_sync("rank1", get).numpy()


def join(rank, port, route):
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    only_tcp = {"_transports": ["uv"], "_channels": ["basic"]} if route == "tcp" else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{port}", **only_tcp)
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        run(Contestant())
    rpc.shutdown()


if __name__ == "__main__":
    meeting = free_port(), sys.argv[1]
    multiprocessing.get_context("spawn").Process(target=join, args=(1, *meeting)).start()
    join(0, *meeting)
