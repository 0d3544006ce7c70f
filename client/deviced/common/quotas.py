"""The quotas as people name them, for the server's settings and for `deviced token`."""

from collections.abc import Callable
from typing import NamedTuple

from deviced.common.sizes import parse_seconds, parse_size


class Quota(NamedTuple):
    name: str  # In identity.proto.
    flag: str
    metavar: str
    parse: Callable[[str], float]
    default: int
    meaning: str


# fmt: off
QUOTAS = [
    Quota("memory_bytes", "memory", "SIZE", parse_size, 0,
          "memory on each executor; by default, half of it"),
    Quota("streams", "streams", "N", int, 16_384, "streams on each executor"),
    Quota("queued_bytes", "queued", "SIZE", parse_size, 1 << 30,
          "unfinished commands on each executor, at 1 KiB each plus their data"),
    Quota("buffer_bytes", "buffers", "SIZE", parse_size, 4 << 30,
          "requests, transfers and answers that wait in the server"),
    Quota("builds", "builds", "N", int, 4, "builds at one time"),
    Quota("primitive_bytes", "primitives", "SIZE", parse_size, 512 << 20,
          "built ops, graphs and kernels"),
    Quota("leases", "leases", "N", int, 1024, "clients at one time"),
    Quota("lease_seconds", "lease_time", "TIME", parse_seconds, 86_400,
          "the longest lease_timeout"),
]
# fmt: on
