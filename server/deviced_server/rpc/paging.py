"""Pages of a list that may change between calls."""

from collections.abc import Callable, Collection
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from deviced.common.limits import MAX_PAGE_SIZE

M = TypeVar("M", bound=Message)

_PAGE_BYTES = 3 << 20  # gRPC clients take 4 MiB by default.


class PageRequest(Protocol):
    page_size: int
    page_token: str


def page(
    keys: Collection[str], request: PageRequest, describe: Callable[[str], M]
) -> tuple[list[M], str]:
    """Returns items in key order, and the next page's token: the last key given."""
    rest = sorted(filter(request.page_token.__lt__, keys))
    items: list[M] = []
    total = 0
    for item in map(describe, rest[: min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)]):
        if (total := total + item.ByteSize()) > _PAGE_BYTES and items:
            break
        items.append(item)
    return items, rest[len(items) - 1] if len(rest) > len(items) else ""


def numeric_key(number: int) -> str:
    return f"{number:020}"
