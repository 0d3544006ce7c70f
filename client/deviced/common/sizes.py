"""Byte counts and durations as people write and read them."""

import datetime
import re
from decimal import Decimal

_PREFIXES = "kmgt"
_SIZE = re.compile(rf"(\d+(?:\.\d+)?) *(?:([{_PREFIXES}])(i?))?b?", re.IGNORECASE | re.ASCII)

_UNITS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
    )
    for name in names.split()
}


def parse_size(text: str) -> int:
    """Reads "4096", "8 GB" (powers of 1000) or "8GiB" (powers of 1024)."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096, 500MB or 8GiB")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def parse_seconds(text: str) -> float:
    """Reads "90", "90s", "500ms", "10 min" or "1h30m"."""
    parts = re.findall(r"(\d+(?:\.\d+)?) *([a-z]*) *|(.)", text.strip().lower(), re.ASCII | re.S)
    units = [_UNITS.get(unit or "s" * (len(parts) == 1)) for _, unit, _ in parts]
    if not parts or None in units or any(stray for *_, stray in parts):
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m or 1h30m")
    return sum(float(number) * (unit or 0) for (number, *_), unit in zip(parts, units, strict=True))


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{size} B"
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(datetime.timedelta(seconds=round(seconds)))
