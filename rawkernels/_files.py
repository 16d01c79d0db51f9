"""Writing files that are whole or absent, whoever else writes them or is killed meanwhile."""

import glob
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_ABANDONED_AFTER = 3600  # seconds without a write
_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_unfinished: dict[Path, int] = {}  # with the process that writes each, since a forked one inherits this


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    with suppress(OSError):  # not every system can open or sync a folder
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def publish(temporary: Path, path: Path) -> None:
    """Rename a finished file, so that even after a power cut `path` is the old file or the new one."""
    sync_file(temporary)
    temporary.replace(path)
    sync_folder(path.parent)


def _tidy_and_end(number: int, frame: object) -> None:
    for path, process in list(_unfinished.items()):
        if process == os.getpid():
            with suppress(OSError):
                path.unlink()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # a container's first process outlives that


@contextmanager
def _removed_afterwards(path: Path) -> Iterator[None]:
    """Also if a signal ends the process, which runs no `finally`. A program's own handlers stay."""
    allowed = threading.current_thread() is threading.main_thread()
    caught = [number for number in _ENDINGS if allowed and signal.getsignal(number) is signal.SIG_DFL]
    _unfinished[path] = os.getpid()
    for number in caught:
        signal.signal(number, _tidy_and_end)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        del _unfinished[path]
        for number in caught:
            if signal.getsignal(number) is _tidy_and_end:
                signal.signal(number, signal.SIG_DFL)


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
    with _removed_afterwards(temporary):
        yield temporary
        if durable:
            publish(temporary, path)
        else:
            temporary.replace(path)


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
