"""Words with their tags: from CoNLL columns, from lists of both, or from a text and spans in it."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import Regex, pre_tokenizers

from .._core.messages import InputError, counted
from .cells import as_list, as_name, as_text, as_written
from .columns import LABEL, TEXT, ColumnError, Reading, Role, Schema, Wanted, plain
from .conll import conll_sentences
from .delimited import first_lines, header_in
from .delimited import split as split_line
from .files import TextFile
from .grid import HEAD_ROWS
from .labelled import label_names
from .lines import DELIMITED_SUFFIXES, is_json
from .split import HeldOut, Split, read_split
from .tables import Row, Source, Table
from .tag_marks import OUTSIDE, tag_parts

MAX_TAGGED = 2**21  # characters in a raw text, all of whose words are kept
TOO_LONG = f"a text has more than {MAX_TAGGED:,} characters, the limit for tagging; divide it"
_WORDS = Role("words", TEXT.flag, ("tokens",), ("words",))
_TAGS = Role("tags", LABEL.flag, ("tags", "ner_tags"), ("labels", "label", "ner", "entities", "spans"))
_ENTITIES = Role("entities", LABEL.flag, ("entities",), ("spans", "labels", "label"))
_USUAL = (*_WORDS.best, *_WORDS.others, *_TAGS.best, *_TAGS.others)
# Words end at spaces and punctuation, and each Chinese character is one, as in BERT's own tokenizer.
_SPLITTER = pre_tokenizers.Sequence(
    [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(r"\p{Han}"), "isolated")]
)

Span = tuple[int, int]


class Tagged(NamedTuple):
    line: int
    text: str  # as it was given, or else the words with spaces between them
    spans: Sequence[Span]  # each word's start and end in the text
    tags: Sequence[str]  # as they were given, or for entities in BIO

    @property
    def pair(self) -> None:
        return None


def word_spans(text: str) -> list[Span]:
    """The words of a raw text, with offsets in Python's characters."""
    if len(text) > MAX_TAGGED:
        raise InputError(TOO_LONG)
    return [span for _, span in _SPLITTER.pre_tokenize_str(text)]


def read_tagged(source: Source, reading: Reading, held_out: HeldOut) -> Split[Tagged]:
    """The names of the tags start with "O"."""
    split = read_split(tagged_examples, source, reading, held_out)
    uses = [(each.line, tag) for each in split.own for tag in each.tags]
    names = label_names(split.origins[0], uses, doubts_marks=False)  # "." is a part of speech
    if len({*names, *reading.kept_labels}) < 2:
        raise InputError(f"{split.origins[0].name}: every tag is {names[0]!r}, expected at least two kinds")
    parts = tag_parts({*names, *reading.kept_labels, *(tag for each in split.held_out for tag in each.tags)})
    kinds = {parts[name].kind for name in (*names, *reading.kept_labels)}
    for example in split.held_out:
        for tag in example.tags:
            if parts[tag].kind not in kinds:
                raise split.origins[1].error(
                    example.line, f"the tag {tag!r:.80} is not in {split.origins[0].name}"
                )
    if all(map(str.isdecimal, names)):
        advice = "write them as O, B-PER, I-PER and so on, to learn entities"
        split.origins[0].warn(
            split.own[0].line, f"the tags are numbers, so each is a kind of its own; {advice}"
        )
    # An entity may be longer in the evaluation than any of its kind was in training.
    names += sorted({tag for example in split.held_out for tag in example.tags}.difference(names))
    split.names = sorted(names, key=lambda name: name != OUTSIDE)
    return split


def tagged_examples(table: Table) -> list[Tagged]:
    file = table.origin
    if isinstance(file, TextFile) and not is_json(file) and not _has_lists(file, table.reading):
        examples = [_joined(each.line, each.words, each.tags) for each in conll_sentences(file)]
    else:
        examples = list(table.read(_SCHEMA, _example))
        _refuse_lone_words(table, examples)
    if empty := [example for example in examples if not example.tags]:
        file.warn(empty[0].line, f"passed over the rows that have no word, {len(empty):,} in all")
    if cut := [example for example in examples if _cuts_a_word(example)]:
        cause = f"a span starts or ends inside a word, on {counted(len(cut), 'row')} in all"
        file.warn(cut[0].line, f"{cause}; offsets count Python's characters from 0, and end after the last")
    if len(empty) == len(examples):
        raise InputError(f"{file.name} holds no words")
    return [example for example in examples if example.tags]


def _refuse_lone_words(table: Table, examples: Sequence[Tagged]) -> None:
    """Some tables have a row for each word, and a column that numbers the sentences."""
    if len(examples) > 1 and all(len(each.tags) < 2 for each in examples):
        for each in examples:
            if each.tags and each.tags[0].startswith("I-"):
                cause = "each row has one word, and this one goes on with an entity"
                raise table.origin.error(
                    each.line, f"{cause}; expected a sentence's words and tags in each row"
                )


def _cuts_a_word(example: Tagged) -> bool:
    """In a script that has spaces between its words, that suggests offsets which are counted otherwise."""
    joints = (end for (_, end), (start, _) in itertools.pairwise(example.spans) if end == start)
    return any(re.fullmatch("[A-Za-zÀ-ɏЀ-ӿ]{2}", example.text[at - 1 : at + 1]) for at in joints)


def _joined(line: int, words: Sequence[str], tags: Sequence[str]) -> Tagged:
    ends = itertools.accumulate(len(word) + 1 for word in words)
    spans = [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)]
    # A letter's case in "b-PER" or "o" means nothing.
    tags = [tag[0].upper() + tag[1:] if re.match("[bieslu]-|o$", tag) else tag for tag in tags]
    return Tagged(line, " ".join(words), spans, tags)


def _has_lists(file: TextFile, reading: Reading) -> bool:
    """Whether each row of a delimited file is a whole sentence."""
    if reading.names_columns or file.suffix not in DELIMITED_SUFFIXES:
        return reading.names_columns
    lines, wanted = [line[:4096] for _, line in first_lines(file, 2 * HEAD_ROWS)], Wanted(_SCHEMA, reading)
    for place, line in enumerate(lines[:HEAD_ROWS]):
        separator, names = header_in(line, wanted) or (",", [])
        if wanted.recognised(names) > 1:
            # Under such a header, a cell with several tags is a list or has spaces in it.
            cells = (cell for row in lines[place + 1 :] for cell in split_line(row, separator))
            return any(re.search(r"^\[.*]$|\S \S", cell) for cell in cells)
    return False


def _columns(names: Sequence[str], reading: Reading) -> dict[str, int]:
    text, _ = reading.texts_among(names)
    if not text and _WORDS.is_among(names) and not (TEXT.is_among(names) and _has_only_spans(names)):
        return {"words": _WORDS.find(names), "tags": _TAGS.find(names, reading.label)}
    tags = _ENTITIES if _ENTITIES.is_among(names) else _TAGS
    return {"words": TEXT.find(names, text), "tags": tags.find(names, reading.label)}


_SCHEMA = Schema(_columns, _USUAL, spaces=True)  # which offsets count


def _has_only_spans(names: Sequence[str]) -> bool:
    return set(map(plain, names)) & set(map(plain, (*_TAGS.best, *_TAGS.others))) <= {"entities", "spans"}


def _example(row: Row) -> Tagged:
    given, column = row.cells["words"], row.columns["tags"]
    marks = as_list(row.cells["tags"])
    if marks is None:  # tags with spaces between them
        marks = row.text("tags").split()
    has_spans = (
        any(isinstance(mark, Mapping) or as_list(mark) for mark in marks) if marks else isinstance(given, str)
    )
    if has_spans:
        as_text(given, row.columns["words"])
        return _from_spans(row.line, as_written(given), marks)
    words = as_list(given)
    words = (
        row.text("words").split()
        if words is None
        else [as_text(word, row.columns["words"]) for word in words]
    )
    tags = [as_name(mark, column) for mark in marks]
    if len(words) != len(tags):
        raise ColumnError(
            f"{counted(len(words), 'word')} but {counted(len(tags), 'tag')}, expected a tag for each word"
        )
    if "" in tags:
        raise ColumnError(f"the word {words[tags.index('')]!r:.80} has an empty tag; write O for none")
    return _joined(row.line, words, tags)


def _entity(mark: Any, text: str) -> tuple[int, int, str]:
    values = as_list(mark) or []
    if isinstance(mark, Mapping):
        fields = {plain(str(key)): value for key, value in mark.items()}
        keys = (
            ("start", "startoffset"),
            ("end", "endoffset"),
            ("label", "type", "entity", "entitygroup", "tag"),
        )
        values = [next((fields[key] for key in usual if key in fields), None) for usual in keys]
    start, end, label = (
        [as_name(value, "an entity") for value in values] if len(values) == 3 else ("", "", "")
    )
    start, end = start.removesuffix(".0"), end.removesuffix(".0")
    if not (re.fullmatch(r"-?\d{1,12}", start) and re.fullmatch(r"-?\d{1,12}", end) and label):
        raise ColumnError(f"got the entity {as_written(mark):.80}, expected its start, end and label")
    covered = text[int(start) : int(end)]
    if not 0 <= int(start) < int(end) <= len(text) or covered.isspace():
        raise ColumnError(
            f"the span {start} to {end} is empty or outside its text of {len(text):,} characters"
        )
    quoted = mark.get("text") if isinstance(mark, Mapping) else None
    if isinstance(quoted, str) and quoted.strip() != covered.strip():
        cause = f"the span {start} to {end} holds {covered!r:.80}, but its text is {quoted!r:.80}"
        raise ColumnError(f"{cause}; count Python's characters, from 0, and end after the last")
    return int(start), int(end), label


def _from_spans(line: int, text: str, marks: Sequence[Any]) -> Tagged:
    """An entity that starts or ends inside a word splits the word there."""
    if len(text) > MAX_TAGGED:
        raise ColumnError(TOO_LONG)
    spans: list[Span] = []
    tags: list[str] = []
    at = 0

    def add(start: int, end: int, first: str, later: str) -> None:
        for index, (left, right) in enumerate(word_spans(text[start:end])):
            spans.append((start + left, start + right))
            tags.append(later if index else first)

    for start, end, label in sorted({_entity(mark, text) for mark in marks}):
        if start < at:
            raise ColumnError(f"the span {start} to {end} overlaps another; a word can have only one tag")
        add(at, start, OUTSIDE, OUTSIDE)
        add(start, end, f"B-{label}", f"I-{label}")
        at = end
    add(at, len(text), OUTSIDE, OUTSIDE)
    return Tagged(line, text, spans, tags)
