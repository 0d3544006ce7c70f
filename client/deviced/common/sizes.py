"""Byte counts as people write and read them."""

import re
from decimal import Decimal

_PREFIXES = "kmgt"
_SIZE = re.compile(rf"(\d+(?:\.\d+)?) *(?:([{_PREFIXES}])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Reads "4096", "8 GB" (powers of 1000) or "8GiB" (powers of 1024)."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096, 500MB or 8GiB")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{size} B"
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"
