"""Records what streams run, for as long as a timeline is being taken."""

from deviced.v1.server_pb2 import RecordTimelineResponse
from deviced_server.executor.stream import Stream
from deviced_server.executor.work import Launch

_MOST_AT_ONCE = 30_000


class Recorder:
    """It needs the scheduler's lock. With a key, it takes only that identity's work."""

    def __init__(self, key: str | None) -> None:
        self._key = key
        self._spans: list[tuple[int, int, str, float, float]] = []
        self._names: dict[tuple[int, int], str] = {}
        self._dropped = 0

    def add(self, stream: Stream, launch: Launch, start: float, end: float) -> None:
        if self._key not in (None, stream.owner.account.terms.key):
            return
        if len(self._spans) < _MOST_AT_ONCE:
            self._spans.append((stream.owner.client, stream.id, launch.routine.name, start, end))
            self._names[stream.owner.client, stream.id] = stream.name
        else:
            self._dropped += 1

    def take(self) -> RecordTimelineResponse:
        taken = RecordTimelineResponse(dropped=self._dropped)
        for client, stream, name, start, end in self._spans:
            taken.spans.add(
                client_id=client,
                stream=stream,
                stream_name=self._names.pop((client, stream), None),
                name=name,
                start_ns=int(start * 1e9),
                end_ns=int(end * 1e9),
            )
        self._spans, self._dropped = [], 0
        return taken
