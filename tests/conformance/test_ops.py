"""Each op alone gives NumPy's result, or is one that the device says it lacks."""

import numpy as np
import pytest

import deviced
from deviced.common.ops import OPS
from support.op_cases import CASES, OTHER_CASES, UFUNC_CASES, in_plain_numpy, need_of, title
from support.oracle import assert_same, downloaded, in_numpy


def check(stream, lacks, case):
    name, operands, attributes = case
    result = stream.run(name, *operands, **attributes)
    if (need := need_of(case)) in lacks:
        with pytest.raises(deviced.Unimplemented, match=f"lacks {need}, which {name} needs"):
            downloaded(result)
        return
    expected = in_numpy(in_plain_numpy, name, operands, attributes)
    is_half = getattr(expected, "dtype", None) == np.float16
    assert_same(downloaded(result), expected, rtol=2e-3 if is_half else 1e-5)


def test_every_op_has_a_case():
    assert {name for name, _, _ in CASES} == set(OPS)


def test_ufuncs(executor, lacks, some):
    """test_results.py has them all, on every type, in a few graphs."""
    for case in some(UFUNC_CASES, 12):
        check(executor.create_stream(), lacks, case)


@pytest.mark.parametrize("case", OTHER_CASES, ids=title)
def test_the_other_ops(stream, lacks, case):
    check(stream, lacks, case)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("take", [1.0, 2.0], [0, -3]), "index -3 is out of bounds for axis 0 of size 2"),
        (("take", [1.0, 2.0], np.uint64([2**64 - 1])), f"index {2**64 - 1} is out of bounds"),
        (("pow", [2, 2], [1, -1]), "negative integer powers"),
    ],
)
def test_a_bad_value_fails_its_stream_alone(executor, stream, call, message):
    with pytest.raises(deviced.InvalidArgument, match=message):
        stream.download(stream.run(*call))
    good = executor.create_stream().run("take", [1.0, 2.0], [-1, 0])
    assert np.asarray(good).tolist() == [2, 1]
