"""The heads that `Bert` offers by name, with their losses and labels."""

import reprlib
from collections import Counter
from collections.abc import Callable, Mapping, Set, Sized
from typing import Any, Literal, NamedTuple, TypeAlias

from rawkernels._checks import as_integer

from .._core.limits import MAX_ROWS
from .._families._family import CLASS_SUFFIXES, Family, HeadKind
from .._hub.folder import CONFIG
from .._network.losses import CrossEntropy, Loss

HeadName: TypeAlias = Literal["classify", "mlm"] | None


class Offer(NamedTuple):
    kind: HeadKind
    loss: Callable[[int], Loss] | None  # from the number of the outputs' columns

    @property
    def has_labels(self) -> bool:
        return self.kind in ("sequence", "tokens")


HEADS: dict[HeadName, Offer] = {
    None: Offer(None, None),
    "classify": Offer("sequence", CrossEntropy),
    "mlm": Offer("masked_lm", CrossEntropy),
}


def stored_kind(stored: Mapping[str, Any], family: Family) -> HeadKind:
    """The head that a config.json names."""
    names = stored.get("architectures") or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"architectures: got {reprlib.repr(names)} in {CONFIG}, expected a list of names")
    architecture = "".join(names)
    if architecture.endswith("ForPreTraining"):
        return family.pretraining_head
    return next((kind for kind, suffix in CLASS_SUFFIXES.items() if architecture.endswith(suffix)), None)


def default_labels(count: object) -> tuple[str, ...]:
    return tuple(f"LABEL_{i}" for i in range(as_integer("num_labels", count, 1, MAX_ROWS)))


def stored_labels(stored: Mapping[str, Any]) -> tuple[str, ...]:
    names = stored.get("id2label")
    if not names:
        return default_labels(stored.get("num_labels", 2))
    if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
        got = reprlib.repr(names)
        raise ValueError(f"id2label: got {got} in {CONFIG}, expected a name for each number from 0")
    as_integer("num_labels", len(names), 1, MAX_ROWS)
    return tuple(str(names[str(i)]) for i in range(len(names)))


def checked_labels(head: HeadName, num_labels: object, label_names: Any) -> tuple[str, ...]:
    """A model's label names, from whichever of the two arguments the user gave."""
    if not HEADS[head].has_labels:
        if num_labels is not None or label_names is not None:
            raise ValueError(f"head: got {head!r} with num_labels or label_names, expected 'classify'")
        return ()
    if label_names is None:
        return default_labels(2 if num_labels is None else num_labels)
    is_list = isinstance(label_names, Sized) and not isinstance(label_names, str | Mapping | Set)
    if not (is_list and len(label_names)):
        raise TypeError(f"label_names: got {label_names!r}, expected a list of names")
    as_integer("num_labels", len(label_names), 1, MAX_ROWS)
    names = tuple(map(str, label_names))
    if len(set(names)) < len(names):
        raise ValueError(
            f"label_names: got {Counter(names).most_common(1)[0][0]!r} again, expected each once"
        )
    if num_labels is not None and as_integer("num_labels", num_labels) != len(names):
        raise ValueError(f"num_labels: got {num_labels}, expected {len(names)} to match label_names")
    return names
