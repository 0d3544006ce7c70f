"""Pages of a list that may change between calls."""

import heapq
import itertools
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from deviced.common.limits import MAX_PAGE_SIZE

T = TypeVar("T")

_PAGE_BYTES = 3 << 20  # gRPC clients take 4 MiB by default.


class PageRequest(Protocol):
    page_size: int
    page_token: str


def page(
    items: Mapping[str, T], request: PageRequest, bytes_of: Callable[[T], int] = lambda _: 0
) -> tuple[list[T], str]:
    """Returns items in key order, and the next page's token: the last key given."""
    size = min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
    token = request.page_token
    keys = heapq.nsmallest(size + 1, (key for key in items if key > token))
    totals = itertools.accumulate(bytes_of(items[key]) for key in keys[:size])
    size = max(sum(total <= _PAGE_BYTES for total in totals), 1)
    return [items[key] for key in keys[:size]], keys[size - 1] if len(keys) > size else ""


def numeric_key(number: int) -> str:
    return f"{number:020}"
