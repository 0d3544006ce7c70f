"""What metrics and quotas cost: a named token with metrics on, beside the owner with them off."""

import asyncio
import contextlib
from collections.abc import Callable

import numpy as np
from huggingface_hub import hf_hub_download

import deviced
from features import softmax
from overhead import blocking_workloads
from servers import TOKEN
from timing import Workload, print_table, seconds_each

TARGET = 1.05


def workloads(client: deviced.Client) -> dict[str, Workload]:
    executor = client.get_or_create_executor("cpu:0")
    stream, values = executor.create_stream(), np.ones((3001, 2053), "float32")
    x, ids = stream.upload(values), np.ones((1, 32), "int64")
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = executor.get_or_create_primitive(deviced.OnnxModel(file))

    def waited(work: Callable[[], object], count: int) -> Workload:
        def run(count: int) -> None:
            for _ in range(count):
                work()
                stream.sync()

        return Workload(run, count)

    return blocking_workloads(client) | {
        "23.5 MiB up": waited(lambda: stream.upload(values), 5),
        "23.5 MiB down": waited(lambda: stream.download(x), 5),
        "its softmax, fused": waited(lambda: stream.run(softmax, x), 20),
        "a model on 32 tokens": waited(
            lambda: stream.run(model, dict.fromkeys(model.inputs, ids)), 20
        ),
    }


async def main() -> None:
    with contextlib.ExitStack() as stack:

        def owner_of_a_server(**flags: str) -> deviced.Client:
            address = stack.enter_context(
                deviced.local_server(listen="127.0.0.1:0", admin_token=TOKEN, **flags)
            )
            return stack.enter_context(deviced.connect(address, token=TOKEN))

        plain, operator = owner_of_a_server(), owner_of_a_server(metrics="127.0.0.1:0")
        member = deviced.connect(operator.address, token=operator.tokens.create("member"))
        sides = {
            "plain": workloads(plain),
            "guarded": workloads(stack.enter_context(member)),
        }
        works = list(sides["plain"])
        seconds = await seconds_each(
            {f"{side} {work}": sides[side][work] for work in works for side in sides}, rounds=41
        )
    rows = []
    for work in works:
        without, with_them = (seconds[f"{side} {work}"] * 1e6 for side in sides)
        ratio = with_them / without
        rows.append(
            [
                work,
                f"{without:.1f}",
                f"{with_them:.1f}",
                f"{ratio:.2f}x" + ", MISSED" * (ratio > TARGET),
            ]
        )
    print_table(
        "Metrics and quotas, over TCP, µs",
        ["Work", "Without", "With", f"Ratio (target {TARGET})"],
        rows,
    )


if __name__ == "__main__":
    asyncio.run(main())
