"""Ways to hold a stream up or to fail it, so that tests wait on gates and not on sleeps."""

import numpy as np

from deviced import Spec
from deviced.objects import uploads

LARGE = 100_000  # Elements enough that an op goes to a worker thread.


class Gate:
    """Holds a stream, by an upload whose bytes come only with `open`."""

    def __init__(self, stream):
        self._stream = stream
        self.array, command = stream._declare(Spec(1, "float32"))
        command.upload.chunked = True
        self._queued = command, stream._queue.send(command)

    def open(self):
        stream, host = self._stream, np.ones(1, np.float32)
        sending = uploads.send_chunks(
            stream._tenancy, *self._queued, uploads.chunks_of(host, self.array._spec, None)
        )
        return stream._session.drive(sending)


def fail(stream, index=7):
    """Queues an op that only the device can find fault with."""
    return stream.run("take", [1.0, 2.0], [index])


def occupy(stream, size=2500):
    """Queues one op that keeps a worker for many seconds: integer matmul has no BLAS."""
    ones = stream.run("ones", shape=(size, size), dtype="int64")
    return stream.run("matmul", ones, ones)
