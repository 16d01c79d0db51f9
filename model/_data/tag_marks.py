"""What a tag says: the kind of its entity, and its mark in BIOES."""

import re
from collections.abc import Collection
from typing import NamedTuple

OUTSIDE = "O"
_UNNAMED = "entity"  # the kind, where the tags are only B, I and O
_MARK, _KIND = "(?P<mark>[BIMESLU])", "(?P<kind>.+)"
_USUAL = f"{_MARK}-{_KIND}"
_OTHER_FORMS = f"{_MARK}_{_KIND}", f"{_KIND}[-_]{_MARK}"
_SAME_MARKS = {"M": "I", "L": "E", "U": "S"}  # of BMES and BILOU


class Parts(NamedTuple):
    mark: str
    kind: str


def tag_parts(tags: Collection[str]) -> dict[str, Parts]:
    """A plain tag is inside an entity of its own name. Only the other tags tell whether E-MAIL is one."""
    inside = set(tags) - {OUTSIDE}
    plain = {tag: Parts("I" if tag in inside else OUTSIDE, tag) for tag in tags}
    if {"B", "I"} <= inside <= set("BIES"):
        return plain | {tag: Parts(tag, _UNNAMED) for tag in inside}
    for form in _USUAL, *_OTHER_FORMS:
        found = (match for tag in inside if (match := re.fullmatch(form, tag)))
        marked = {m.string: Parts(_SAME_MARKS.get(m["mark"], m["mark"]), m["kind"]) for m in found}
        begun, continued = ({kind for mark, kind in marked.values() if mark in each} for each in ("B", "IE"))
        if begun & continued or (form == _USUAL and 2 * len(marked) > len(inside)):
            return plain | marked
    return plain
