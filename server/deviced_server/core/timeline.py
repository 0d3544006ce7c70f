"""Gathers what the executors' streams ran."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from deviced.common.errors import StateLost
from deviced.v1.server_pb2 import RecordTimelineResponse
from deviced_server.core.executor import Executor
from deviced_server.core.identity import Identity
from deviced_server.core.runtime import Runtime
from deviced_server.executor.link import Pin
from deviced_server.executor.link_pb2 import Call, Recording

_PERIOD_SECONDS = 0.1


async def record(
    runtime: Runtime, viewer: Identity, seconds: float
) -> AsyncIterator[RecordTimelineResponse]:
    """An admin sees every identity's work, and the others their own."""
    pins: dict[Executor, Pin] = {}
    end, is_last = time.monotonic() + seconds, False
    while not is_last:
        is_last = time.monotonic() >= end
        pins = {each: pins.get(each) or each.link.new_pin() for each in runtime.executors}
        for executor, pin in pins.items():
            wanted = Recording(pin=pin.number, key=None if viewer.is_admin else viewer.key)
            with contextlib.suppress(StateLost):
                spans = (await executor.link.ask(Call(take_spans=wanted))).spans
                spans.device = executor.key
                for client in {each.client_id for each in spans.spans}:
                    if lease := runtime.leases.by_client_id.get(client):
                        spans.clients.append(lease.client)
                yield spans
        await asyncio.sleep(min(_PERIOD_SECONDS, end - time.monotonic()))
