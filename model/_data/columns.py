"""Which columns of a table hold the texts and the label."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

#: The first name of each list wins over the others. Two of the others together are ambiguous.
TEXT_NAMES = (
    *("text", "texts", "sentence", "content", "body", "message", "review", "comment", "utterance"),
    *("question", "query", "document", "description", "tweet", "input", "review_text", "comment_text"),
)
LABEL_NAMES = (
    *("label", "labels", "category", "class", "target", "intent", "sentiment", "topic", "tag"),
    *("gold_label", "label_text", "is_duplicate"),
)
PAIR_NAMES = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("query", "passage"),
)


class Example(NamedTuple):
    line: int  # where it starts in its file
    text: str
    pair: str | None = None
    label: str | None = None


class ColumnError(Exception):
    """These names are not a usable header."""


def plain(name: str) -> str:
    """A name without its letter case, spaces and punctuation: "Sentence 1" is "sentence1"."""
    return re.sub(r"[\W_]", "", name.casefold()) or name.strip()


def pairs_among(names: Sequence[str]) -> list[tuple[str, str]]:
    present = set(map(plain, names))
    return [both for both in PAIR_NAMES if present.issuperset(map(plain, both))]


@dataclass(frozen=True)
class Columns:
    """What the user said about a table. A name left as None is found among the common ones."""

    text: str | None = None
    pair: str | None = None
    label: str | None = None
    header: str | None = None  # comma-separated names, for a file that has none
    #: The text columns that a model was trained on. They win over the common names, where a file has them.
    trained: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        flags = "--text-column", "--pair-column", "--label-column", "--header"
        for flag, value in zip(flags, (self.text, self.pair, self.label, self.header), strict=True):
            if not isinstance(value, str | None):
                raise TypeError(f"{flag}: got {value!r:.80}, expected a string")

    def recognised(self, names: Sequence[str]) -> int:
        """How many of `names` look like a header's."""
        given = self.text, self.pair, self.label, *self.trained
        known = (*given, *TEXT_NAMES, *LABEL_NAMES, *sum(PAIR_NAMES, ()))
        return len({plain(name) for name in names} & {plain(name) for name in known if name})

    def locate(self, names: Sequence[str], labelled: bool) -> tuple[int, int | None, int | None]:
        """The positions of the text, the second text of a pair, and the label."""
        text, pair = self.text, self.pair
        if text is None and pair is None:
            present, pairs = set(map(plain, names)), pairs_among(names)
            if self.trained and present.issuperset(map(plain, self.trained)):
                text, pair = (*self.trained, None)[:2]
            elif len(pairs) > 1:
                choices = " or ".join(" with ".join(both) for both in pairs)
                raise ColumnError(f"the texts could be {choices}; pass --text-column and --pair-column")
            elif pairs:
                text, pair = pairs[0]
        found = (
            _position(names, "text", text, TEXT_NAMES),
            _position(names, "pair", pair, ()) if pair else None,
            _position(names, "label", self.label, LABEL_NAMES) if labelled else None,
        )
        for position in found:
            if position is not None and found.count(position) > 1:
                raise ColumnError(f"the column {names[position]!r} was chosen for two purposes")
        return found


def _position(names: Sequence[str], role: str, given: str | None, common: Sequence[str]) -> int:
    for wanted in ([given],) if given else (common[:1], common[1:]):
        keys = {plain(name) for name in wanted}
        matches = [i for i, name in enumerate(names) if plain(name) in keys]
        if len(matches) > 1 and given:
            matches = [i for i in matches if names[i] == given] or matches
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = " or ".join(repr(names[i]) for i in matches)
            raise ColumnError(f"the {role} could be {choices}; rename one or choose with --{role}-column")
    shown = ", ".join(repr(name[:40]) for name in names[:20])
    if given:
        raise ColumnError(f"no column is called {given!r}; found {shown}")
    raise ColumnError(f"no {role} column among {shown}; name it with --{role}-column")
