"""A kernel's source together with its headers, which is what a compiled kernel's name must cover."""

import re
from pathlib import Path

_INCLUDE = re.compile(r'^\s*#\s*include\s*"(.+?)"', re.MULTILINE)


def source_and_headers(folder: Path, source: str) -> dict[str, str]:
    """The text of `source`, and then of every header that it may include, by their paths from `folder`.

    A header that is not there is left for the compiler to find or to report.
    """
    texts: dict[str, str] = {}

    def read(name: str) -> None:
        texts[name] = (folder / name).read_text(encoding="utf-8")
        for header in _INCLUDE.findall(texts[name]):
            if header not in texts and (folder / header).exists():
                read(header)

    read(source)
    return texts
