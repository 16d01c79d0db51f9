"""Whole-number division that rounds up."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    """The least multiple of `b` that is not below `a`."""
    return ceil_div(a, b) * b
