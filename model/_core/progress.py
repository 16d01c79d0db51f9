"""The bar that a long job shows on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LONG_JOB = 2  # seconds


@contextmanager
def progress_bar(is_wanted: bool, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Gives the function that counts finished work."""
    if not (is_wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=f" {unit}", unit_scale=True, delay=_LONG_JOB, leave=False) as bar:
        yield bar.update
