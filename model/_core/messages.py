"""How the commands speak to their user."""

import errno
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rawkernels._backend import BackendUnavailableError

#: Warnings say what was assumed about the input; information says how a run is going.
log = logging.getLogger("rawkernels")

# What a terminal obeys: control characters, and those that turn the direction of writing.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class InputError(ValueError):
    """A file or setting cannot be used. The message says where, why and what to do."""


class TrainingError(RuntimeError):
    """A run cannot go on. Its last checkpoint is untouched."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def escaped(text: str) -> str:
    """Users' text as it may be shown on a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escaped(record.getMessage()), ()
    return True


log.addFilter(_escape_record)


def report(error: BaseException, speaker: str = "rawkernels") -> None:
    """One line for what the user can mend, and a traceback for what may be our own fault."""
    expected = ValueError, TypeError, OSError, MemoryError, TrainingError, BackendUnavailableError
    if os.environ.get("RAWKERNELS_TRACEBACK") or not isinstance(error, expected):
        print(escaped("".join(traceback.format_exception(error))), end="", file=sys.stderr)
    else:
        print(escaped(f"{speaker}: error: {error}"), file=sys.stderr)
    sys.stderr.flush()


@contextmanager
def explaining_memory(work: str, advice: str) -> Iterator[None]:
    """The back end says how many bytes it lacked. This adds what for, and which flags to change."""
    try:
        yield
    except MemoryError as error:
        amount = str(error).partition(". ")[0]  # a second sentence advises callers of `Bert`
        raise MemoryError(f"out of memory for {work}{f' ({amount})' if amount else ''}; {advice}") from None


@contextmanager
def explaining_writes(path: Path | str, flag: str) -> Iterator[None]:
    """The system's errors name a temporary file, or for a full disk no file at all."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        advice = f"make room or choose another {flag}" if error.errno in _FULL else f"choose another {flag}"
        raise type(error)(f"cannot write to {path} ({error.strerror or error}); {advice}") from None
