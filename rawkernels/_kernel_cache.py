"""Compiled kernels on disk. Each entry starts with a digest, so that a driver never sees a damaged one."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path

from ._files import writing

_DIGEST_SIZE = hashlib.sha256().digest_size


def cached(path: Path, build: Callable[[], bytes]) -> bytes:
    """The binary at `path` if it is whole, and otherwise what `build` gives, which is then stored there."""
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_SIZE] == hashlib.sha256(entry[_DIGEST_SIZE:]).digest():
            return entry[_DIGEST_SIZE:]
    binary = build()
    # Without a cache, the next process only compiles again.
    with contextlib.suppress(OSError), writing(path, "wb", durable=False) as file:
        file.write(hashlib.sha256(binary).digest() + binary)
    return binary
