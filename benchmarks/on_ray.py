"""Short Ray tasks that each encode a sentence, with and without a server on their node."""

import importlib.util
import os
import statistics
import tempfile
import time

import numpy as np
from huggingface_hub import hf_hub_download

from isolation import stay_on_loopback
from timing import print_table

TASKS = 60
IDS = np.random.default_rng(0).integers(1000, 30_000, (1, 32))
INPUTS = {"input_ids": IDS, "attention_mask": IDS * 0 + 1, "token_type_ids": IDS * 0}


def loaded(file: str):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # A task has one core.
    return onnxruntime.InferenceSession(file, options)


def loading(file: str) -> float:
    return loaded(file).run(None, INPUTS)[0].sum()


def sharing(file: str) -> float:
    import deviced.ray

    executor = deviced.ray.connect().get_or_create_executor("cpu:0")
    model = executor.container("models").get_or_create(
        "encoder", lambda: executor.get_or_create_primitive(deviced.OnnxModel(file))
    )
    with executor.create_stream() as stream:
        return stream.download(stream.run(model, INPUTS)["last_hidden_state"]).sum()


class Holding:
    def __init__(self, file: str) -> None:
        self._session = loaded(file)

    def encode(self) -> float:
        return self._session.run(None, INPUTS)[0].sum()


def main(file: str, state: str) -> None:
    import ray

    import deviced.ray

    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
    actors = [ray.remote(Holding).options(num_cpus=0).remote(file) for _ in os.sched_getaffinity(0)]
    tasks = ray.remote(loading), ray.remote(sharing)
    ways = {
        "tasks that load the model": lambda n: tasks[0].remote(file),
        "tasks that use their node's deviced": lambda n: tasks[1].remote(file),
        "an actor for each core, each with a copy": lambda n: actors[
            n % len(actors)
        ].encode.remote(),
    }
    expected, rates = loading(file), {name: [] for name in ways}
    with deviced.ray.start(state_dir=state):
        for _ in range(4):
            for name, submit in ways.items():
                started = time.perf_counter()
                np.testing.assert_allclose(
                    ray.get(list(map(submit, range(TASKS)))), expected, atol=1e-2
                )
                rates[name].append(TASKS / (time.perf_counter() - started))
    ray.shutdown()
    print_table(
        "Short tasks on Ray",
        ["Way", "Tasks a second"],
        [[name, f"{statistics.median(x[1:]):.0f}"] for name, x in rates.items()],
    )


if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if "ENCODER_FILE" not in os.environ:  # The namespace cannot reach the hub.
        os.environ["ENCODER_FILE"] = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if not importlib.util.find_spec("ray") or not stay_on_loopback():
        print("\nShort tasks on Ray: skipped, as they need ray and a network namespace")
    else:
        with tempfile.TemporaryDirectory() as state:
            main(os.environ["ENCODER_FILE"], state)
