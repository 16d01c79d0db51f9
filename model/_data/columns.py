"""Which columns of a table a task reads: their roles, their usual names, and the flags that name others."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

MAX_COLUMNS = 2**16
NO_SUCH_COLUMN = "no column is called"
_PUNCTUATION = re.compile(r"[\W_]")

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
    """A text or a pair of texts, with what its task reads beside it."""

    line: int  # where it starts in its file
    text: str
    pair: str | None = None
    label: str | None = None
    labels: tuple[str, ...] = ()
    score: float | None = None
    negatives: tuple[str, ...] = ()
    kept: Mapping[str, str] | None = None  # the columns of `Reading.keep`


#: A row as any format gives it: its line, the names of its columns, and its values.
Record: TypeAlias = tuple[int, Sequence[str], Sequence[Any]]


class ColumnError(Exception):
    """These names are not a usable header, or this value does not suit its column. The caller knows where."""


@dataclass(frozen=True)
class Reading:
    """What the user said about a table. A column left as None is found by its usual names."""

    text: str | None = None
    pair: str | None = None
    label: str | None = None
    header: str | None = None  # comma-separated names, for a file that has none
    encoding: str | None = None
    label_separator: str | None = None
    keep: tuple[str, ...] = ()  # columns to carry along
    #: The columns of the text and of any pair that were named for training, with "" for one that was not.
    trained: tuple[str, ...] = ()
    kept_labels: tuple[str, ...] = ()  # which the new model has, whether the data does or not
    #: The places in the training data's cells such as [0, 1, 1], or 0 if those listed names.
    label_places: int | None = None
    #: Read and split as the first release did, so that a run which it stopped resumes on the same rows.
    first_rules: bool = False

    def __post_init__(self) -> None:
        flags = "text-column", "pair-column", "label-column", "header", "encoding", "label-separator"
        values = self.text, self.pair, self.label, self.header, self.encoding, self.label_separator
        for flag, value in zip(flags, values, strict=True):
            if not isinstance(value, str | None):
                raise TypeError(f"--{flag}: got {value!r:.80}, expected a string")

    @property
    def names_columns(self) -> bool:
        return bool(self.text or self.pair or self.label or self.header or self.keep)

    def texts_among(self, names: Sequence[str]) -> tuple[str | None, str | None]:
        """The columns that are named for the text and the pair: now, or else in training if they are here."""
        if self.text or self.pair or not set(map(plain, names)) >= set(map(plain, self.trained)) - {""}:
            return self.text, self.pair
        text, pair = (*self.trained, "", "")[:2]
        return text or None, pair or None


def plain(name: str) -> str:
    """A name without its letter case, spaces and punctuation: "Sentence 1" is "sentence1"."""
    return _PUNCTUATION.sub("", name.casefold()) or name.strip()


def listed(names: str) -> list[str]:
    return [name.strip() for name in names.split(",")]


class Role(NamedTuple):
    """What a column is for. Of its usual names, the `best` win; two of one rank are ambiguous."""

    name: str
    flag: str
    best: Sequence[str] = ()
    others: Sequence[str] = ()

    def is_among(self, names: Sequence[str]) -> bool:
        return not set(map(plain, names)).isdisjoint(map(plain, (*self.best, *self.others)))

    def find(self, names: Sequence[str], given: str | None = None) -> int:
        for wanted in ([given],) if given else (self.best, self.others):
            keys = set(map(plain, wanted))
            matches = [i for i, name in enumerate(names) if plain(name) in keys]
            if len(matches) > 1 and given:
                matches = [i for i in matches if names[i] == given] or matches
            if len(matches) == 1:
                return matches[0]
            if matches:
                choices = " or ".join(repr(names[i]) for i in matches[:20])
                raise ColumnError(
                    f"the {self.name} could be {choices}; rename one or choose with {self.flag}"
                )
        shown = ", ".join(repr(name[:40]) for name in names[:20])
        if given:
            raise ColumnError(f"{NO_SUCH_COLUMN} {given!r}; found {shown}")
        raise ColumnError(f"no {self.name} column among {shown}; name it with {self.flag}")


TEXT = Role("text", "--text-column", TEXT_NAMES[:1], TEXT_NAMES[1:])
PAIR = Role("pair", "--pair-column")
LABEL = Role("label", "--label-column", LABEL_NAMES[:1], LABEL_NAMES[1:])


class Schema(NamedTuple):
    """The columns that a task reads."""

    #: From a table's names to the position of each role, the text's first.
    choose: Callable[[Sequence[str], Reading], dict[str, int]]
    usual: Sequence[str] = ()  # the names that mark a header, beside those of texts and labels
    labelled: bool = True
    #: Says which further columns are read, where a row may have any number of them.
    open_ended: Callable[[str], bool] = lambda _: False
    spaces: bool = False  # whether those around a text are part of it


def pairs_among(names: Sequence[str]) -> list[tuple[str, str]]:
    present = set(map(plain, names))
    return [both for both in PAIR_NAMES if present.issuperset(map(plain, both))]


def text_columns(names: Sequence[str], reading: Reading) -> dict[str, int]:
    """The text, and the second text if the table holds pairs."""
    text, pair = reading.texts_among(names)
    if text is None and pair is None and (pairs := pairs_among(names)):
        if len(pairs) > 1:
            choices = " or ".join(" with ".join(both) for both in pairs)
            raise ColumnError(f"the texts could be {choices}; pass --text-column and --pair-column")
        text, pair = pairs[0]
    return {"text": TEXT.find(names, text)} | ({"pair": PAIR.find(names, pair)} if pair else {})


def texts_and(label: Role) -> Schema:
    def choose(names: Sequence[str], reading: Reading) -> dict[str, int]:
        return text_columns(names, reading) | {"label": label.find(names, reading.label)}

    return Schema(choose, (*label.best, *label.others))


TEXTS = Schema(text_columns, labelled=False)


class Wanted:
    """A schema, with what the user said."""

    def __init__(self, schema: Schema, reading: Reading) -> None:
        self.schema, self.reading = schema, reading
        given = reading.text, reading.pair, reading.label, *listed(reading.label or ""), *reading.trained
        self.given = {plain(name) for name in given if name}
        self.known = self.given | set(
            map(plain, (*TEXT_NAMES, *LABEL_NAMES, *sum(PAIR_NAMES, ()), *schema.usual))
        )

    def recognised(self, names: Sequence[str]) -> int:
        """How many of `names` look like a header's."""
        return len({plain(name) for name in names[:MAX_COLUMNS] if len(name) < 1000} & self.known)

    def locate(self, names: Sequence[str]) -> dict[str, int]:
        found = self.schema.choose(names, self.reading)
        positions = list(found.values())
        for position in positions:
            if positions.count(position) > 1:
                raise ColumnError(f"the column {names[position]!r} was chosen for two purposes")
        return found
