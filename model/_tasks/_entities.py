"""Entities from the tags of words, by the rules of the CoNLL evaluation."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._data.tag_marks import OUTSIDE, tag_parts


class Entity(NamedTuple):
    kind: str
    first: int  # word
    last: int


class Scheme:
    """What a model's tags mean. Plain ones have no mark for a beginning, so a run of one is one entity."""

    def __init__(self, tags: Sequence[str]) -> None:
        parts = tag_parts(tags)
        self._parts = [parts[tag] for tag in tags]
        self.kinds = sorted({kind for mark, kind in self._parts if mark != OUTSIDE})

    def entities(self, tagged: Iterable[tuple[int, int]]) -> list[Entity]:
        """From each word's position and its tag's number, in one text. A stray I or E begins an entity."""
        found: list[Entity] = []
        open_kind = None
        for position, tag in tagged:
            mark, kind = self._parts[tag]
            if mark in "IE" and kind == open_kind:
                found[-1] = found[-1]._replace(last=position)
            elif mark != OUTSIDE:
                found.append(Entity(kind, position, position))
            open_kind = kind if mark in "BI" else None
        return found
