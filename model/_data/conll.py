"""CoNLL columns: a word first and its tag last on each line, and a blank line after each sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .cells import as_name
from .delimited import split as split_line
from .files import TextFile

_HEADER = re.compile(r"(word|token)s? .*(tag|label|ner|entity)s?", re.IGNORECASE)
_TAG = re.compile(r"O|[BIES]-\w\S*")
_NUMBERING = re.compile(r"(sent\w*[ :_-]*|s)?\d+([-.]\d+)?", re.IGNORECASE)  # of words, or of sentences


class Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]
    columns: int


def conll_sentences(file: TextFile) -> list[Sentence]:
    """Many such files have another column first, which would be learnt as the words."""
    sentences = list(_sentences(file))
    words = [word for sentence in sentences[:100] for word in sentence.words]

    def mostly(pattern: re.Pattern[str]) -> bool:
        return sum(bool(pattern.fullmatch(word)) for word in words) > 0.75 * len(words)

    if mostly(_TAG) or (mostly(_NUMBERING) and sentences[0].columns > 2):
        cause = f"the first column holds {'tags' if mostly(_TAG) else 'numbers'}"
        expected = "the word first and its tag last, and a blank line after each sentence"
        raise file.error(sentences[0].line, f"{cause}, expected {expected}")
    return sentences


def _sentences(file: TextFile) -> Iterator[Sentence]:
    start = [line for line in file.start().split("\n")[:100] if line.strip()]
    delimiters = "\t,;" if file.suffix == ".csv" else "\t"
    separator = next(
        (s for s in delimiters if 2 * sum(s in line.strip() for line in start) > len(start)), None
    )

    def cells_of(line: str) -> list[str]:
        if separator in (",", ";"):
            cells = split_line(line, separator)
        else:
            cells = (
                line.split("\t")
                if separator and "\t" in line.strip()
                else re.split(r"[ \t]+", line.strip(" \t\n"))
            )
        cells = [cell.strip(" \n\ufeff\x1a") for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        return cells

    widths = Counter(
        len(cells) for line in start if not line.startswith("#") and len(cells := cells_of(line)) > 1
    )
    width = max(widths, key=widths.__getitem__, default=2)
    words: list[str] = []
    tags: list[str] = []
    first = 0  # the line on which the last sentence began
    for number, line in enumerate(itertools.chain(file.lines(), [""]), 1):
        cells = cells_of(line)
        if not cells or cells[0] == "-DOCSTART-":
            if words:
                yield Sentence(first, words, tags, width)
            words, tags = [], []
        elif (
            not words
            and line.startswith("# ")
            and (len(cells) != width or " = " in line or separator == "\t")
        ):
            continue  # a comment
        elif not first and _HEADER.fullmatch(" ".join(cells)):
            file.warn(number, "passed over the header")
        elif len(cells) != width or not cells[0]:
            expected = f"expected {width} columns, the word first and its tag last"
            raise file.error(number, f"got {line.strip()!r:.80}, {expected}")
        else:
            first = first if words else number
            words.append(cells[0])
            tags.append(as_name(cells[-1], "the tag"))
