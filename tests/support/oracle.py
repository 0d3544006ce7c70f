"""Compares a device's results with NumPy's."""

import warnings

import numpy as np

import deviced


def downloaded(nest):
    if isinstance(nest, dict):
        return {key: downloaded(each) for key, each in nest.items()}
    if isinstance(nest, tuple | list):
        return [downloaded(each) for each in nest]
    return np.asarray(nest) if isinstance(nest, deviced.Array) else nest


def in_numpy(function, *operands, **fixed):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        copies = (each.copy() if isinstance(each, np.ndarray) else each for each in operands)
        return function(*copies, **fixed)


def ulps(found, exact):
    """The error in units of the last place. `exact` may have a wider type."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
        unit = np.spacing(np.minimum(abs(rounded), np.nextafter(np.finfo(found.dtype).max, 0)))
        error = abs(found - exact) / unit
    agree = (found == rounded) & ~np.isfinite(rounded) | np.isnan(found) & np.isnan(rounded)
    return np.where(agree, 0, np.where(np.isnan(error), np.inf, error))


def assert_same(found, expected, *, within_ulps=0, rtol=None):
    """By default bit for bit, except that one NaN is as good as another."""
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, within_ulps=within_ulps, rtol=rtol)
        return
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if rtol is not None and expected.dtype.kind in "fc":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(found, expected, rtol=rtol, atol=rtol * scale)
        return
    if within_ulps and expected.dtype.kind == "f":
        wrong = ulps(found, expected) > within_ulps
        assert not wrong.any(), (np.argwhere(wrong)[:5], found[wrong][:5], expected[wrong][:5])
    else:
        np.testing.assert_array_equal(found, expected)
    if expected.dtype.kind == "f":
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))
