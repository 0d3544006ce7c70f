"""Several processes classify scikit-learn's digits through one server.

Whichever worker comes first fits a small network and puts its weights in a container; the others
wait for them. Each then spreads the images over sub-streams, and checks every result with NumPy.
"""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import deviced

WORKERS = 4
SUB_STREAMS = 3
PASSES = 200
LAYERS = ("hidden_weights", "hidden_bias", "output_weights", "output_bias")


class Report(NamedTuple):
    executor_pid: int
    fitted: bool
    images: int
    held_out_accuracy: float
    started: float
    ended: float


def fit(images: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    network = MLPClassifier([64], solver="lbfgs", random_state=0).fit(images, labels)
    (hidden, output), (hidden_bias, output_bias) = network.coefs_, network.intercepts_
    return dict(zip(LAYERS, (hidden, hidden_bias, output, output_bias), strict=True))


def classify(images: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
    """Plain NumPy. It runs here as the check, and on the device as a fused graph."""
    hidden = np.maximum(images @ weights[0] + weights[1], 0)
    return np.argmax(hidden @ weights[2] + weights[3], axis=1)


async def work(address: str) -> Report:
    digits = load_digits()
    images = (digits.data / 16).astype(np.float32)
    held_out = np.arange(len(images)) % 4 == 0
    fitted = False

    async with deviced.aio.connect(address) as client:
        executor = await client.get_or_create_executor("cpu:0")
        model = executor.container("digits")

        async def load() -> np.ndarray:
            nonlocal fitted
            fitted = True
            layers = fit(images[~held_out], digits.target[~held_out])
            first = layers.pop(LAYERS[0])
            await model.update(layers)
            return first  # Stored last, so whoever sees it sees the others too.

        await model.get_or_create(LAYERS[0], load)
        weights = [await model.get(name) for name in LAYERS]

        async with executor.create_stream("digits") as stream:
            expected = classify(images, [await stream.download(w) for w in weights])

            async def classify_part(part: np.ndarray, wanted: np.ndarray) -> None:
                async with stream.sub_stream() as sub:
                    batch = sub.upload(part)
                    graph = deviced.trace(classify, batch, weights)
                    for _ in range(PASSES):
                        found = await sub.download(sub.run(graph, batch, weights))
                        np.testing.assert_array_equal(found, wanted)

            started = time.monotonic()
            parts = np.split(images, SUB_STREAMS), np.split(expected, SUB_STREAMS)
            await asyncio.gather(*map(classify_part, *parts))
            ended = time.monotonic()

    accuracy = np.mean(expected[held_out] == digits.target[held_out])
    return Report(executor.pid, fitted, PASSES * len(images), accuracy, started, ended)


def run_worker(address: str) -> Report:
    return asyncio.run(work(address))


def main() -> None:
    with deviced.local_server() as address, deviced.connect(address) as client:
        print(f"server:      {client.device_mapping_string().strip()}", flush=True)
        with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
            reports = list(pool.map(run_worker, [address] * WORKERS))
        cache = client.primitive_cache.stats()
        (container,) = client.list_containers()
        in_use = client.get_executor("cpu:0").memory_in_use()

    images = sum(each.images for each in reports)
    seconds = max(each.ended for each in reports) - min(each.started for each in reports)
    runs = WORKERS * SUB_STREAMS * PASSES
    print(f"clients:     {WORKERS} processes, with {SUB_STREAMS} sub-streams each")
    print(f"executors:   {len({each.executor_pid for each in reports})} opened")
    print(f"graphs:      {cache.size} distinct, {cache.builds} compiled, for {runs:,} runs")
    print(
        f"weights:     fitted by {sum(each.fitted for each in reports)} client, "
        f"{container.size_bytes:,} bytes in the container, {in_use:,} bytes on the device"
    )
    print(
        f"results:     all {images:,} equal NumPy's; "
        f"{reports[0].held_out_accuracy:.1%} of held-out digits are right"
    )
    print(f"rate:        {images / seconds:,.0f} images/s")


if __name__ == "__main__":
    main()
