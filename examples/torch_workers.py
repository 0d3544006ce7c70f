"""PyTorch workers that share one copy of a model's weights. It needs torch.

Each worker builds its module without memory, and gives it views of a container's arrays.
"""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import torch

import deviced

WORKERS = 3


def build_module() -> torch.nn.Module:
    layers = torch.nn.Linear(512, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 8)
    return torch.nn.Sequential(*layers).to(torch.bfloat16).requires_grad_(False)


# NumPy has no bfloat16 of its own, so the two libraries pass it as 16-bit integers.
def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)


def to_torch(view: np.ndarray) -> torch.Tensor:
    # PyTorch has no read-only tensors, and warns of it. Writing to one of these ends the process.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(view.view(np.int16)).view(torch.bfloat16)


def infer(address: str, inputs: np.ndarray) -> np.ndarray:
    with deviced.connect(address) as client:
        views = client.get_or_create_executor("cpu:0").container("model").views()
    with torch.device("meta"):
        module = build_module()
    module.load_state_dict({name: to_torch(view) for name, view in views.items()}, assign=True)
    assert all(
        each.data_ptr() == views[name].ctypes.data for name, each in module.named_parameters()
    )
    return to_numpy(module(to_torch(inputs)))


def main() -> None:
    module, inputs = build_module(), torch.randn(WORKERS, 4, 512, dtype=torch.bfloat16)
    with deviced.local_server() as address, deviced.connect(address) as client:
        executor = client.get_or_create_executor("cpu:0")
        executor.container("model").update({k: to_numpy(v) for k, v in module.state_dict().items()})
        with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
            outputs = list(pool.map(infer, [address] * WORKERS, to_numpy(inputs)))
        held = executor.memory_in_use()
    for batch, output in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(to_torch(output), module(batch))
    print(f"{WORKERS} workers agree with the original module, and share {held:,} bytes of weights")


if __name__ == "__main__":
    main()
