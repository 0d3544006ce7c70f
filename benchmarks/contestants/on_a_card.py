"""Times the functions on a card in CuPy, torch.compile and jax.jit, for benchmarks/card.py.

python on_a_card.py PEER prints a line of JSON: seconds, by function. A process has one peer, as
each wants the card's memory for itself.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from functions import CARD_CASES, CASES, assert_close, operands_for, seconds_per_call

# How a peer takes an array, a function, and a wait for a result, and gives a result back.
Peer = tuple[Callable[..., Any], ...]


def cupy(module: Any) -> Peer:
    wait = module.cuda.runtime.deviceSynchronize
    return module.asarray, lambda f: partial(f, module), lambda _: wait(), module.asnumpy


def torch(module: Any) -> Peer:
    def compiled(function: Callable[..., Any]) -> Any:
        module.compiler.reset()
        return module.compile(module.compiler.wrap_numpy(lambda *given: function(np, *given)))

    upload, wait = lambda x: module.from_numpy(x).cuda(), module.cuda.synchronize
    return upload, compiled, lambda _: wait(), lambda x: x.cpu().numpy()


def jax(module: Any) -> Peer:
    assert module.default_backend() == "gpu"
    module.config.update("jax_default_matmul_precision", "float32")
    compiled = lambda f: module.jit(partial(f, module.numpy))  # noqa: E731
    return module.device_put, compiled, module.block_until_ready, np.asarray


def times(name: str) -> dict[str, float]:
    upload, compiled, wait, download = globals()[name](importlib.import_module(name))
    figures = {}
    for case in CARD_CASES:
        function, operands = CASES[case].function, operands_for(case, "card", "float32")
        call = partial(
            compiled(function), *(x if isinstance(x, float) else upload(x) for x in operands)
        )
        found = call()
        found = tuple(map(download, found)) if isinstance(found, tuple) else download(found)
        assert_close(found, function(np, *operands))
        figures[case] = seconds_per_call(call, "card", wait)
    return figures


def first_result() -> dict[str, float]:
    module = importlib.import_module("cupy")
    began = time.perf_counter()
    assert module.asnumpy(module.exp(module.asarray(np.zeros(4, "float32"))) + 1)[0] == 2
    return {"seconds": time.perf_counter() - began}


if __name__ == "__main__":
    print(json.dumps(first_result() if sys.argv[1] == "first" else times(sys.argv[1])))
