"""Closes a sandbox that nobody is using, to give its context's memory back."""

import asyncio
import contextlib
import time

from deviced.common.errors import StateLost
from deviced_server.core.executor import Executor
from deviced_server.core.leases import Leases

_LOOKS_PER_PERIOD = 4


async def close_when_idle(sandbox: Executor, leases: Leases, seconds: float) -> None:
    """It is idle while it holds nothing but cached primitives, so closing loses nobody's work."""
    with contextlib.suppress(StateLost):
        while True:
            await asyncio.sleep(seconds / _LOOKS_PER_PERIOD)
            totals = (await sandbox.stats()).totals
            is_held = any(x.containers.by_name for x in sandbox.compartments.values())
            is_held |= any(each.holds_primitives_on(sandbox) for each in leases)
            if (
                totals.streams
                or totals.memory_in_use
                or totals.queued_commands
                or sandbox.builds
                or is_held
            ):
                sandbox.last_wanted = time.monotonic()
            elif time.monotonic() - sandbox.last_wanted >= seconds:
                await sandbox.link.close(f"was closed after {seconds:g} idle seconds")
                return
