from dataclasses import astuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviced import DeviceName, InvalidArgument

parse = DeviceName.parse
_ = None


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("/job:train/replica:0/task:5/device:TPU:7", ("train", 0, 5, "TPU", 7)),
        ("/job:train/replica:0/task:5/gpu:7", ("train", 0, 5, "GPU", 7)),
        ("/task:5/CPU:2/job:ps_1", ("ps_1", _, 5, "CPU", 2)),
        ("/device:gpu:6", (_, _, _, "gpu", 6)),
        ("/device:XLA_CPU", (_, _, _, "XLA_CPU", _)),
        ("/replica:*/device:*:6", (_, _, _, _, 6)),
        ("/cpu:*", (_, _, _, "CPU", _)),
        ("/task:007", (_, _, 7, _, _)),
        ("/task:" + "0" * 5000 + "2147483647", (_, _, 2**31 - 1, _, _)),
        ("TPU:4", (_, _, _, "TPU", 4)),
        ("gpu:1", (_, _, _, "gpu", 1)),
        ("", (_,) * 5),
        ("/", (_,) * 5),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_valid_name_gives_its_fields(text, fields):
    assert astuple(parse(text)) == fields


@pytest.mark.parametrize(
    "text",
    [
        *["/tpu:0", "/Gpu:0", "/cpu", "/cpu:", "/job:my-job", "/job:_a", "/job:train/", "GPU:*"],
        *["cpu", " cpu:0", "cpu:0\n", "//", "/task:-1", "/task:+1", "/task:٣", "/device:CPU:0:0"],
        *["/job:a/job:b", "/job:*/job:b", "/cpu:0/device:GPU:1", "/task:2147483648"],
    ],
)
def test_an_invalid_name_is_refused_and_quoted(text):
    with pytest.raises(InvalidArgument) as refusal:
        parse(text)
    assert repr(text) in str(refusal.value)


def test_canonical_text_has_a_fixed_order():
    assert str(parse("/gpu:1/task:02/job:a")) == "/job:a/task:2/device:GPU:1"
    assert str(parse("/device:CPU")) == "/device:CPU:*"
    assert str(parse("/job:a/device:*:6")) == "/job:a"


def test_a_base_fills_only_unset_fields():
    base = parse("/job:a/replica:1/task:2/cpu:3")
    assert str(parse("GPU:0").completed_by(base)) == "/job:a/replica:1/task:2/device:GPU:0"
    with pytest.raises(InvalidArgument, match="unset"):
        base.completed_by(parse("/job:a"))


def test_patterns_compatibility_and_address_spaces():
    full = parse("/job:a/replica:0/task:0/gpu:1")
    assert parse("/job:a/gpu:*").matches(full)
    assert not full.matches(parse("/job:a/gpu:*"))
    assert not parse("/task:1").matches(full)
    assert parse("/job:a").is_compatible_with(parse("/gpu:0"))
    assert not parse("/gpu:0").is_compatible_with(full)
    assert full.shares_address_space_with(parse("/job:a/replica:0/task:0/cpu:0"))
    assert not parse("/job:a").shares_address_space_with(parse("/job:a"))


words = st.from_regex(r"[A-Za-z][A-Za-z0-9_]{0,5}", fullmatch=True)
numbers = st.none() | st.integers(0, 2**31 - 1)


@given(st.builds(DeviceName, st.none() | words, numbers, numbers, words, numbers), st.randoms())
def test_a_name_survives_printing_in_any_order(name, random):
    segments = str(name).split("/")[1:]
    random.shuffle(segments)
    assert parse("/" + "/".join(segments)) == name
