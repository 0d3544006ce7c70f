"""What metrics and quotas cost: a named token with metrics on, beside the owner with them off."""

import asyncio
import contextlib

import deviced
from overhead import blocking_workloads
from servers import TOKEN
from timing import print_table, seconds_each

TARGET = 1.05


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
            "plain": blocking_workloads(plain),
            "guarded": blocking_workloads(stack.enter_context(member)),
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
