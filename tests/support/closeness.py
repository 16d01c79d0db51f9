"""Comparing a result with its float64 reference, by its norm and by its worst element."""

import numpy as np

WORST_ELEMENT = 4  # times the tolerance


def assert_close(name, actual, expected, tolerance, floor=0.0):
    """The relative error is at most `tolerance`, and no element is far beyond that.

    An element is measured against its own size plus the typical size in its row or in the whole array,
    whichever is larger. `floor` is the least typical size, for results that cancel to nearly nothing.
    """
    __tracebackhide__ = True
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, expected {expected.shape}"
    if not expected.size:
        return
    actual, expected = np.atleast_1d(actual, expected)
    assert not np.isnan(expected).any(), f"{name}: the reference has NaN"
    infinite = np.isinf(expected)
    _require(
        name, "not finite", np.where(infinite, actual != expected, ~np.isfinite(actual)), actual, expected
    )
    actual, expected = np.where(infinite, 0, actual), np.where(infinite, 0, expected)

    error, squares = np.abs(actual - expected), expected * expected
    typical = max(np.sqrt(squares.mean()), floor, 1e-300)
    relative = np.sqrt((error * error).mean()) / typical
    sizes = np.abs(expected) + np.maximum(np.sqrt(squares.mean(axis=-1, keepdims=True)), typical)
    summary = (
        f"relative error {relative:.2e} (limit {tolerance:.0e}), worst element {(error / sizes).max():.2e}"
    )
    _require(name, f"off; {summary}", error > WORST_ELEMENT * tolerance * sizes, actual, expected)
    if relative > tolerance:
        raise AssertionError(f"{name}: {summary}")


def assert_same_bits(name, actual, expected):
    __tracebackhide__ = True
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{name}: another shape or dtype"
    bits = f"u{actual.dtype.itemsize}"
    actual, expected = np.atleast_1d(actual, expected)
    _require(name, "different in their bits", actual.view(bits) != expected.view(bits), actual, expected)


def assert_all_same_bits(actual, expected):
    """For two mappings from names to arrays."""
    __tracebackhide__ = True
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert_same_bits(name, actual[name], values)


def _require(name, fault, wrong, actual, expected):
    """Fail if any element is `wrong`, saying where they lie: the pattern usually points to the fault."""
    __tracebackhide__ = True
    if not wrong.any():
        return
    places = np.argwhere(wrong)
    axes = "; ".join(f"axis {axis}: {_runs(np.unique(column))}" for axis, column in enumerate(places.T))
    samples = ", ".join(
        f"{place.tolist()} is {float(actual[*place]):.6g} not {float(expected[*place]):.6g}"
        for place in places[np.unique(np.linspace(0, len(places) - 1, 4).astype(int))]
    )
    raise AssertionError(f"{name} {list(wrong.shape)}: {len(places)} elements are {fault}. {axes}. {samples}")


def _runs(indices):
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    words = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return " ".join(words if len(words) <= 9 else [*words[:8], "...", words[-1]])
