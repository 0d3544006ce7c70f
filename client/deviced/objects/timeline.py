"""Writes what streams ran as a trace in Chrome's format, which Perfetto opens."""

from collections.abc import Iterable
from typing import Any

from deviced.v1.server_pb2 import RecordTimelineResponse


def as_trace(responses: Iterable[RecordTimelineResponse]) -> dict[str, Any]:
    """Each client on each device is shown as a process, and its streams as threads."""
    events: list[dict[str, Any]] = []
    processes: dict[tuple[str, int], int] = {}
    threads: dict[tuple[int, int], int] = {}
    dropped = 0

    def name(kind: str, text: str, **place: int) -> None:
        events.append({"ph": "M", "name": f"{kind}_name", "args": {"name": text}, **place})

    for response in responses:
        dropped += response.dropped
        device = response.device.rpartition("/device:")[2]
        clients = {each.id: f" {each.name} ({each.identity})" for each in response.clients}
        for span in response.spans:
            if (pid := processes.get((device, span.client_id))) is None:
                pid = processes[device, span.client_id] = len(processes) + 1
                who = f"client {span.client_id}{clients.get(span.client_id, '')}"
                name("process", f"{device}: {who}", pid=pid)
            if (tid := threads.get((pid, span.stream))) is None:
                tid = threads[pid, span.stream] = len(threads) + 1
                name("thread", span.stream_name or f"stream {span.stream}", pid=pid, tid=tid)
            times = {"ts": span.start_ns / 1e3, "dur": (span.end_ns - span.start_ns) / 1e3}
            events.append({"ph": "X", "name": span.name, "pid": pid, "tid": tid, **times})
    return {"traceEvents": events, "otherData": {"dropped_spans": dropped}}
