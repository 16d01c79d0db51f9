"""What `predict` and `rank` give for a text."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from .._data.columns import Example
from .._hub.sentence import Floats

_AFTER_LINE = "labels", "probabilities"  # so that the columns before them stay in their places
_ONLY_IN_PYTHON = "pair", "logits"


class _Labelled(NamedTuple):
    text: str
    pair: str | None
    label: str
    probability: float
    logits: Floats  # one for each label, in the model's order
    line: int  # where the text starts in its file, or its position among the texts, from 1


class Prediction(_Labelled):
    """A classifier's or a multi-label model's: six values, and its other fields as attributes alone."""

    def __getattr__(self, name: str) -> Any:
        if name == "text_pair":
            return self.pair
        raise AttributeError(f"this prediction has no field {name!r}")

    def _replace(self, **changes: Any) -> Self:
        changed = super()._replace(**changes)
        vars(changed).update(vars(self))
        return changed


class Answer(SimpleNamespace):
    """Any other model's prediction: `text`, `pair`, `line` and its task's fields."""


class Ranked(NamedTuple):
    position: int  # among the passages, from 0
    score: float
    text: str


def fields_of(example: Example, answer: Mapping[str, Any]) -> dict[str, Any]:
    """A row of the output, in its order."""
    fields: dict[str, Any] = {"text": example.text}
    if example.pair is not None:
        fields["text_pair"] = example.pair
    fields |= answer
    fields["line"] = example.line
    for name in _AFTER_LINE:
        if name in fields:
            fields[name] = fields.pop(name)
    for name, value in (example.kept or {}).items():
        fields[_free_name(name, fields, example.kept or ())] = value
    return fields


def _free_name(name: str, fields: Mapping[str, Any], kept: Iterable[str]) -> str:
    free = name
    while free in fields or free in _ONLY_IN_PYTHON or (free != name and free in kept):
        free = f"input_{free}"
    return free


def prediction_of(example: Example, answer: Mapping[str, Any], logits: Floats | None) -> Prediction | Answer:
    """Only a model that labels whole texts has `logits`."""
    fields = fields_of(example, answer)
    if logits is None:
        return Answer(**{"pair": example.pair, "text_pair": example.pair} | fields)
    label, probability = fields.pop("label"), fields.pop("probability")
    prediction = Prediction(fields.pop("text"), example.pair, label, probability, logits, fields.pop("line"))
    vars(prediction).update(fields)
    return prediction
