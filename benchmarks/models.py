"""One model on the server, beside ONNX Runtime loaded in each process."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import hf_hub_download

import deviced
from timing import print_table

WORKERS = 16
OURS, PEERS = "by name", ["own", "own, one thread"]


class Worker(subprocess.Popen):
    def __init__(self, file: str, address: str, kind: str) -> None:
        program = Path(__file__).with_name("contestants") / "encoders.py"
        command = [sys.executable, program, kind, file, address]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.first_seconds, self.first_result = self.answer()

    def work(self, rows: int, seconds: float) -> None:
        print(rows, seconds, file=self.stdin, flush=True)

    def answer(self) -> list:
        return json.loads(self.stdout.readline())


Start = Callable[[str], Worker]


@contextlib.contextmanager
def crews(start: Start, size: int) -> Iterator[dict[str, list[Worker]]]:
    with contextlib.ExitStack() as at_end:
        made = {x: [at_end.enter_context(start(x)) for _ in range(size)] for x in (OURS, *PEERS)}
        results = [each.first_result for crew in made.values() for each in crew]
        np.testing.assert_allclose(results, [results[-1]] * len(results), atol=1e-5)
        yield made


def in_turns(crews: dict[str, list[Worker]], rows: int, seconds: float, rounds: int) -> dict:
    """Returns each crew's rounds, as each of its workers' times."""
    times = {kind: [] for kind in crews}
    for _ in range(rounds):
        for kind, crew in crews.items():
            time.sleep(0.2)  # ONNX Runtime's threads spin for a while after a run.
            for each in crew:
                each.work(rows, seconds)
            times[kind].append([each.answer() for each in crew])
    return times


def row(
    what: str, figures: dict[str, float], ratio: float, target: float, at_most: bool
) -> list[str]:
    is_met = ratio <= target if at_most else ratio >= target
    verdict = f"{ratio:.2f}x" + ", MISSED" * (not is_met)
    cells = (f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in figures.values())
    return [what, *cells, verdict, f"{target}x or {'less' if at_most else 'more'}"]


def many_workers(start: Start, server: list[int]) -> Iterator[list[str]]:
    def megabytes(pids: list[int]) -> float:
        return sum(psutil.Process(each).memory_full_info().pss for each in pids) / 1e6

    with crews(start, WORKERS) as all_crews:
        rates = {
            kind: statistics.median(sum(len(x) / sum(x) for x in each) for each in rounds)
            for kind, rounds in in_turns(all_crews, 1, 3, 5).items()
        }
        memory = {
            kind: megabytes([each.pid for each in crew] + server * (kind == OURS))
            for kind, crew in all_crews.items()
        }
    yield row(
        f"{WORKERS} workers: PSS, MB", memory, memory[OURS] / min(map(memory.get, PEERS)), 0.4, True
    )
    yield row(
        f"{WORKERS} workers: runs a second",
        rates,
        rates[OURS] / max(map(rates.get, PEERS)),
        1,
        False,
    )


def first_results(start: Start) -> Iterator[list[str]]:
    samples = {kind: [] for kind in ("by file", OURS, *PEERS)}
    for kind in list(samples) * 7:
        with start(kind) as worker:
            samples[kind].append(worker.first_seconds * 1e3)
    medians = {kind: statistics.median(each) for kind, each in samples.items()}
    for kind, target in (("by file", 2), (OURS, 10)):
        figures = {each: medians[each] for each in (kind, *PEERS)}
        ratio = min(map(medians.get, PEERS)) / medians[kind]
        yield row(f"first result {kind}, ms", figures, ratio, target, False)


def latencies(start: Start) -> Iterator[list[str]]:
    with crews(start, 1) as one_each:
        for rows, target in ((1, 1.15), (32, 1.03)):
            medians = {
                kind: 1e3 * statistics.median(x for (times,) in rounds for x in times)
                for kind, rounds in in_turns(one_each, rows, 0.7, 9).items()
            }
            ratio = medians[OURS] / min(map(medians.get, PEERS))
            yield row(f"one client, {rows} x 32 tokens, ms", medians, ratio, target, True)


def main() -> None:
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    with deviced.local_server() as address, deviced.connect(address) as client:
        executor = client.get_or_create_executor("cpu:0")
        model = executor.get_or_create_primitive(deviced.OnnxModel(file))
        executor.container("models").put("encoder", model)
        start, parent = partial(Worker, file, address), psutil.Process(client.server_info().pid)
        server = [each.pid for each in (parent, *parent.children(recursive=True))]
        rows = [*many_workers(start, server), *first_results(start), *latencies(start)]
    header = ["Measure", "deviced", "Own copy", "Own copy, one thread", "Beside the best", "Target"]
    print_table("A sentence encoder", header, rows)


if __name__ == "__main__":
    main()
