"""What commands put out: tables for people, JSON for programs, progress bars and files."""

import contextlib
import dataclasses
import itertools
import json
import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from deviced.common.sizes import format_seconds, format_size

_PROGRESS_DELAY_SECONDS = 0.3
_DIGEST_DIGITS = 12
_LONGEST_SECONDS = 1e12


@dataclass(frozen=True)
class Report:
    """One record or a list of them. JSON has every field; a table has the columns named."""

    records: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    columns: Sequence[str] = ()
    if_empty: str = ""
    text: str = ""  # In place of a table.

    def as_json(self) -> str:
        return json.dumps(self.records, indent=2)

    def as_text(self) -> str:
        if self.text:
            return self.text
        if isinstance(self.records, Mapping):
            return _align([[key, _cell(key, value)] for key, value in _flatten(self.records)])
        rows = [[_cell(key, record[key]) for key in self.columns] for record in self.records]
        return _align([[key.upper() for key in self.columns], *rows]) if rows else self.if_empty


def fields(record: Any) -> dict[str, Any]:
    return dataclasses.asdict(record)


@contextlib.contextmanager
def progress_bar(label: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """It shows only on a terminal, and only once a transfer has proved long."""
    from tqdm import tqdm  # Late, as most commands do without it.

    options: dict[str, Any] = {
        "unit": "B",
        "unit_scale": True,
        "unit_divisor": 1024,
        "disable": None,
    }
    with tqdm(
        desc=plain(label), total=total_bytes, delay=_PROGRESS_DELAY_SECONDS, **options
    ) as bar:
        yield bar.update


@contextlib.contextmanager
def new_file(file: str) -> Iterator[BinaryIO]:
    """It is removed again if the block fails."""
    with open(file, "xb") as out, contextlib.ExitStack() as on_failure:
        on_failure.callback(os.remove, file)
        yield out
        on_failure.pop_all()


def plain(text: str) -> str:
    """Clients choose names, and a name must not steer the terminal or break a row."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clipped(text: str, cells: int) -> str:
    """Cuts plain text to a terminal's width, in which some characters count twice."""
    widths = itertools.accumulate(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
    return text[: sum(each <= cells for each in widths)]


def _flatten(record: Mapping[str, Any]) -> list[tuple[str, Any]]:
    nested = (_flatten(v) if isinstance(v, Mapping) else [(k, v)] for k, v in record.items())
    return [pair for pairs in nested for pair in pairs]


def _cell(key: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{name}={_cell(name, each)}" for name, each in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(_cell(key, each) for each in value)
    if value is None:
        return "-"
    if key in ("utilisation", "busy"):
        return f"{value:.0%}"
    if key == "digest":
        return str(value)[:_DIGEST_DIGITS]
    if key.endswith("_seconds") and isinstance(value, int | float) and not key.startswith("max_"):
        return format_seconds(min(value, _LONGEST_SECONDS))
    if isinstance(value, float):
        return f"{value:,.0f}"
    if isinstance(value, int) and ("byte" in key or key.startswith("memory")):
        return format_size(value) + "/s" * key.endswith("bandwidth")
    return plain(str(value))


def _align(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
