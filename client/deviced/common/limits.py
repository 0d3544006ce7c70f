"""The limits on requests. GetServerInfo reports them, and docs/protocol.md lists them."""

from collections.abc import Collection

from deviced.common.errors import AlreadyExists, InvalidArgument, ResourceExhausted
from deviced.v1.identity_pb2 import Quotas

KIB = 1 << 10
MIB = 1 << 20

MAX_MESSAGE_BYTES = 8 * MIB
MAX_CHUNK_BYTES = 2 * MIB
MAX_READ_BYTES = 1 * MIB
MAX_NAME_BYTES = 1024
MAX_PAGE_SIZE = 1000

MAX_RANK = 32
MAX_ARRAY_BYTES = 1 << 48
MAX_OPERANDS = 4096
MAX_DESCRIPTOR_BYTES = 256 * KIB
MAX_GRAPH_BYTES = 4 * MIB
MAX_SOURCE_BYTES = 4 * MIB
MAX_PRINTED_BYTES = 64 * KIB
MAX_MODEL_FILES = 2048
MAX_LOADED_MODEL_FILES = 4096
MAX_RUN_OUTPUT_BYTES = 64 * MIB
MAX_INSTRUCTIONS = 100_000
MAX_FUSION_ANALYSES = 65_536

MAX_REQUEST_BATCHES = 4096
MAX_BATCH_COMMANDS = 4096
MAX_BATCH_FREES = 65_536
MAX_BACKLOG_BYTES = 64 * MIB

MAX_TOKENS = 4096
MAX_CALLS = 16_384
MAX_TIMELINE_SECONDS = 600
MAX_LEASES = 16_384
MAX_LEASE_SECONDS = 7 * 24 * 3600
MAX_HANDLES = 1 << 20
MAX_STREAMS = 65_536
MAX_FREE_SUB_STREAMS = 64
MAX_REGIONS = 16_384
MAX_RESOURCES = 65_536

# What a queued command or an unanswered query counts against a backlog, besides its data.
COMMAND_WEIGHT = 1 * KIB
OPERAND_WEIGHT = 16


def read_bytes(max_bytes: int) -> int:
    """Returns the most that the answer to a Read of this `max_bytes` may hold."""
    return min(max_bytes or MAX_READ_BYTES, MAX_READ_BYTES)


def check_new_handle(handle: int, taken: Collection[int]) -> None:
    if handle == 0:
        raise InvalidArgument("a new handle must not be 0", "BAD_HANDLE")
    if handle in taken:
        raise AlreadyExists(f"handle {handle} is in use", "HANDLE_IN_USE")
    if len(taken) >= MAX_HANDLES:
        message = f"this lease holds {len(taken):,} handles on this executor; free some"
        raise ResourceExhausted(message, "OVER_LIMIT")


def check_quota(identity: str, quotas: Quotas, quota: str, wanted: float) -> None:
    if wanted > (limit := getattr(quotas, quota)) > 0:
        raise over_quota(identity, quota, wanted, limit)


def over_quota(identity: str, quota: str, wanted: float, limit: int) -> ResourceExhausted:
    message = f"{identity} would have {wanted:,.0f} {quota}, and its quota is {limit:,}"
    return ResourceExhausted(message, "OVER_QUOTA", quota=quota, wanted=int(wanted), limit=limit)


def check_seconds(what: str, seconds: float, limit: int) -> None:
    if not 0 <= seconds <= limit:
        raise InvalidArgument(f"{what} is up to {limit:,} seconds, not {seconds:g}", "BAD_TIMEOUT")


def check_name(what: str, name: str) -> None:
    try:
        size = len(str.encode(name))
    except (TypeError, UnicodeEncodeError):
        raise InvalidArgument(f"{what} must be text, not {name!r}", "BAD_NAME") from None
    check_count(f"bytes in {what}", size, MAX_NAME_BYTES)


def check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidArgument(
            f"too many {what}: {count:,}, and the limit is {limit:,}", "OVER_LIMIT", limit=limit
        )
