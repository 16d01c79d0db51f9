"""Kernel source on disk: the folder in use, and a source together with its headers."""

import functools
import os
import re
from pathlib import Path

_INCLUDE = re.compile(r'^\s*#\s*include\s*"(.+?)"', re.MULTILINE)


def folder_in_use(shipped: Path, variable: str, sources: str) -> Path:
    """`shipped`, or the copy of it that the environment's `variable` names. `sources` is their pattern.

    An older version's copy is refused, since its kernels take other arguments than the launchers pass.
    """
    if not os.environ.get(variable):
        return shipped
    copy = Path(os.environ[variable])
    for source in sorted(path.relative_to(shipped) for path in shipped.glob(sources)):
        if not (copy / source).is_file():
            raise FileNotFoundError(
                f"{variable}: got {copy}, expected a copy of {shipped}, but it has no {source}."
                " If it is from an older version, copy that folder afresh and make your edits again there."
                f" Or unset {variable} to run the shipped kernels."
            )
    return copy


@functools.lru_cache(256)
def _headers_in(text: str) -> tuple[str, ...]:
    """Most sources share their headers, and searching one takes longer than reading it."""
    return tuple(_INCLUDE.findall(text))


def source_and_headers(folder: Path, source: str) -> dict[str, str]:
    """The text of `source`, and then of every header that it may include, by their paths from `folder`.

    A compiled kernel's name must cover all of these. A header that is not there is left for the compiler.
    """
    texts: dict[str, str] = {}

    def read(name: str) -> None:
        with open(os.path.join(folder, name), encoding="utf-8") as file:  # pathlib would take thrice as long
            texts[name] = file.read()
        for header in _headers_in(texts[name]):
            if header not in texts and os.path.exists(os.path.join(folder, header)):
                read(header)

    read(source)
    return texts
