"""Labelled examples, checked and split before any training starts."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._core.messages import InputError, counted, log
from .._tasks.settings import Settings
from .batches import SPLIT
from .columns import Example
from .files import PathLike, TextFile
from .tables import read_examples


class Labelled(NamedTuple):
    train: list[Example]
    held_out: list[Example]
    names: list[str]


def read_labelled(path: PathLike, settings: Settings) -> Labelled:
    file = TextFile(path, settings.encoding)
    train = _read(file, settings)
    names = _label_names(file, train)
    if not settings.eval:
        share = 0.1 if settings.held_out is None else settings.held_out
        train, held_out = _split(train, share, settings.seed)
        if share and not held_out:
            raise InputError(f"{path}: no label has an example to spare; pass --eval, or --held-out 0")
        return Labelled(train, held_out, names)
    file = TextFile(settings.eval, settings.encoding)
    held_out, known = _read(file, settings), set(names)
    if (train[0].pair is None) != (held_out[0].pair is None):
        raise InputError(f"one of {path} and {file.path} holds pairs of texts, and the other single texts")
    for example in held_out:
        if example.label not in known:
            raise file.error(example.line, f"the label {example.label!r} is not in {path}")
    return Labelled(train, held_out, names)


def _read(file: TextFile, settings: Settings) -> list[Example]:
    try:
        examples = list(read_examples(file, settings.columns, labelled=True))
    except InputError as error:
        if file.suffix != ".txt" or settings.header:
            raise
        raise InputError(f"{error}. For text without labels, pass --task mlm") from None
    empty = [example for example in examples if not example.text]
    if len(empty) == len(examples):
        raise InputError(f"{file.path} holds no texts")
    if empty:
        log.warning(
            f"{file.path}, line {empty[0].line}: kept {counted(len(empty), 'row')} with an empty text"
        )
    return examples


def _label_names(file: TextFile, examples: Sequence[Example]) -> list[str]:
    first_lines = {str(example.label): example.line for example in reversed(examples)}
    if len(first_lines) < 2:
        raise InputError(f"{file.path}: every label is {examples[0].label!r}, expected at least two kinds")
    spellings: dict[str, str] = {}
    for name in sorted(first_lines, key=first_lines.__getitem__):
        key = unicodedata.normalize("NFKC", name).casefold().removesuffix(".0").rstrip(".")
        if (other := spellings.setdefault(" ".join(key.split()), name)) != name:
            log.warning(
                f"{file.path}, line {first_lines[name]}: the label {name!r} counts apart from {other!r} "
                f"on line {first_lines[other]}; spell them alike if they are one"
            )
    counts = Counter(example.label for example in examples)
    if lone := [example for example in examples if counts[example.label] == 1]:  # a slip, or a row of totals
        log.warning(
            f"{file.path}, line {lone[0].line}: kept {counted(len(lone), 'label')} with only one example, "
            f"starting with {lone[0].label!r}"
        )
    # Whole numbers go in their own order, so that the labels 0 to 11 keep those numbers.
    return sorted(first_lines, key=lambda name: (len(name) if name.isdecimal() else 0, name))


def _split(examples: list[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Hold out `share` of each label, but never its last example."""
    rows = defaultdict(list)
    for row in np.random.default_rng([seed, SPLIT]).permutation(len(examples)).tolist():
        rows[examples[row].label].append(row)
    held: set[int] = set()
    seen = 0
    for group in rows.values():
        seen += len(group)  # what rounding takes from one label goes to the next
        held.update(group[: min(int(np.ceil(share * seen - 1e-9)) - len(held), len(group) - 1)])
    kept = [each for row, each in enumerate(examples) if row not in held]
    return kept, [examples[row] for row in sorted(held)]
