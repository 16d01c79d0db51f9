"""Writing files that are whole or absent, whoever else writes them or is killed meanwhile."""

import glob
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_ABANDONED_AFTER = 3600  # seconds without a write


def publish(temporary: Path, path: Path) -> None:
    """Rename a finished file, so that even after a power cut `path` is the old file or the new one."""
    with temporary.open("rb+") as file:
        os.fsync(file.fileno())
    temporary.replace(path)
    with suppress(OSError):  # not every system can open or sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """The name of a new file, which takes the place of `path` only if the block ends without an error.

    A cache that checks what it reads need not be `durable`, and then does not wait for the disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{path.name[:48]}."  # short enough for any file system, in any alphabet
    for left in path.parent.glob(f"{glob.escape(stem)}*.partial"):
        with suppress(OSError):
            if time.time() - left.stat().st_mtime > _ABANDONED_AFTER:
                left.unlink()
    temporary = path.with_name(f"{stem}{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        if durable:
            publish(temporary, path)
        else:
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def writing(path: Path, mode: str = "wb", durable: bool = True) -> Iterator[IO[Any]]:
    """`replacing`, with the file open. Text is UTF-8. A pipe or a device is written to, not replaced."""
    text: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    if path.exists() and not path.is_file():
        with path.open(mode, **text) as file:
            yield file
    else:
        with replacing(path, durable) as temporary, temporary.open(mode, **text) as file:
            yield file
