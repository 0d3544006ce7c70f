"""Sizes and durations, as people type them."""

import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviced.common.sizes import format_size, parse_seconds, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("8GiB", 8 << 30), ("8 GB", 8 * 10**9), (" 1.5mib ", 3 << 19), ("2Ki", 2048)],
)
def test_a_size(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90s", 90), ("500ms", 0.5), ("10 Min", 600), ("1.5h", 5400), ("1h 30m", 5400)],
)
def test_a_duration(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "-1", "1,5", "1e3", "GiB", "s", "1h30", "1 2", "5 parsecs"])
@pytest.mark.parametrize("parse", [parse_size, parse_seconds])
def test_what_is_unclear_is_refused(parse, text):
    with pytest.raises(ValueError, match="such as"):
        parse(text)


@given(st.tuples(*[st.integers(0, 999)] * 4), st.sampled_from(["", " "]))
def test_the_parts_of_a_duration_add_up(parts, gap):
    named = dict(zip(["days", "hours", "minutes", "seconds"], parts, strict=True))
    text = gap.join(f"{count}{gap}{unit if gap else unit[0]}" for unit, count in named.items())
    assert parse_seconds(text) == datetime.timedelta(**named).total_seconds()


@given(st.integers(0, 1 << 50))
def test_a_size_that_is_shown_can_be_typed(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)
