"""The examples to train on and those to evaluate on: a second table, or a held-out part of the first."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from .._core.messages import InputError, counted, log
from .batches import SPLIT
from .columns import Reading
from .files import Origin
from .tables import Source, Table

_COMPARED = 1 << 16  # characters; no model sees further into a text


class _Text(Protocol):
    @property
    def line(self) -> int: ...
    @property
    def text(self) -> str: ...
    @property
    def pair(self) -> str | None: ...


E = TypeVar("E", bound=_Text)


class HeldOut(NamedTuple):
    """What to evaluate on: the table `source`, or else a `share` of the data (by default a tenth)."""

    source: Source = None
    share: float | None = None
    seed: int = 0


@dataclass
class Split(Generic[E]):
    train: list[E]
    held_out: list[E]
    digests: tuple[str, str | None]  # of the data, and of a second table
    origins: tuple[Origin, Origin]  # of `train` and of `held_out`, for messages
    columns: Mapping[str, str]  # the name of each role's column in the data
    own: list[E]  # the data's examples in their order, whether held out or not
    names: list[str] = field(default_factory=list)  # of the labels or tags
    facts: dict[str, int] = field(default_factory=dict)  # about the data's form, for metrics.json


def folded(text: str) -> str:
    """The same for two texts that differ only in letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text[:_COMPARED]).casefold().split())


def same_texts(example: _Text) -> Hashable:
    return folded(example.text), example.pair and folded(example.pair)


def read_split(
    read: Callable[[Table], list[E]],
    source: Source,
    reading: Reading,
    held_out: HeldOut,
    *,
    together: Callable[[E], Hashable] | None = None,
    label: Callable[[E], Hashable] = lambda _: None,
    can_judge: Callable[[list[E]], bool] = lambda _: True,
) -> Split[E]:
    """Examples that agree in `together`, or else in their texts, stay on one side. Each `label` gives its
    share, but never its last example, and a group is held out only if it `can_judge` a model."""
    table = Table(source, reading)
    examples, origin = read(table), table.origin
    texts = list(map(same_texts, examples))
    _note_repeats(origin, examples, texts)
    if held_out.source is not None:
        other = Table(held_out.source, reading, "the evaluation data")
        judged = read(other)
        if (examples[0].pair is None) != (judged[0].pair is None):
            both = f"{origin.name} and {other.origin.name}"
            raise InputError(f"one of {both} holds pairs of texts, and the other single texts")
        trained = set(texts)
        if seen := [example for example in judged if same_texts(example) in trained]:
            rows = f"{len(seen):,} of the {counted(len(judged), 'row')} to evaluate on"
            other.origin.warn(
                seen[0].line, f"{origin.name} also has the text of {rows}, which flatters the score"
            )
        return Split(
            examples, judged, (table.digest, other.digest), (origin, other.origin), table.columns, examples
        )

    share = 0.1 if held_out.share is None else held_out.share
    groups: Sequence[Hashable] = list(map(together, examples)) if together else texts
    if reading.first_rules:
        groups = range(len(examples))
    held = _held_rows(examples, groups, label, can_judge, share, held_out.seed) if share else set()
    if share and not held:
        if len(set(groups)) == len(examples):
            raise InputError(f"{origin.name}: no example can be spared; pass --eval, or --held-out 0")
        log.warning(
            f"{origin.name}: no text can be held out with all its rows, so nothing is evaluated; see --eval"
        )
    train = [example for row, example in enumerate(examples) if row not in held]
    return Split(
        train,
        [examples[row] for row in sorted(held)],
        (table.digest, None),
        (origin, origin),
        table.columns,
        examples,
    )


def _note_repeats(origin: Origin, examples: Sequence[E], texts: Sequence[Hashable]) -> None:
    first: dict[Hashable, int] = {}
    repeats = [row for row, text in enumerate(texts) if first.setdefault(text, row) != row]
    if repeats:
        again, earlier = examples[repeats[0]], examples[first[texts[repeats[0]]]]
        rows = f"{counted(len(repeats), 'row')} whose text came before"
        origin.warn(again.line, f"kept {rows}, as this one's did on {origin.unit} {earlier.line}")


def _held_rows(
    examples: list[E],
    groups: Sequence[Hashable],
    label: Callable[[E], Hashable],
    can_judge: Callable[[list[E]], bool],
    share: float,
    seed: int,
) -> set[int]:
    members = defaultdict(list)
    for row in np.random.default_rng([seed, SPLIT]).permutation(len(examples)).tolist():
        members[groups[row]].append(row)
    strata = defaultdict(list)
    for rows in members.values():
        strata[label(examples[rows[0]])].append(rows)
    left = Counter(map(label, examples))
    held: set[int] = set()
    seen = 0
    for stratum in strata.values():
        seen += sum(map(len, stratum))  # what rounding takes from one label goes to the next
        quota = math.ceil(share * seen - 1e-9)
        for rows in stratum:
            if len(held) >= quota:
                break
            group = [examples[row] for row in rows]
            taken = Counter(map(label, group))
            # One text with very many rows, such as the empty one, must not become the whole evaluation.
            too_many = len(rows) > max(2 * share * len(examples), 2 * len(examples) / len(members))
            if not too_many and can_judge(group) and all(left[name] > count for name, count in taken.items()):
                held.update(rows)
                left.subtract(taken)
    return held
