"""The heads that `Bert` offers by name, with their losses and labels."""

import functools
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping, Set, Sized
from typing import Any, Literal, NamedTuple, TypeAlias

from rawkernels._checks import as_integer

from .._core.limits import MAX_ROWS
from .._families._family import CLASS_SUFFIXES, Family, HeadKind
from .._hub.folder import CONFIG
from .._network.contrastive import Ranking
from .._network.losses import Cells, CrossEntropy, Loss

HeadName: TypeAlias = Literal["classify", "mlm", "multilabel", "regress", "tag", "rerank", "embed"] | None


class Offer(NamedTuple):
    kind: HeadKind
    loss: Callable[[int], Loss] | None  # from the number of the outputs' columns
    labels: int = 0  # how many it has unless told; 0 if it takes none
    problem_type: str | None = None  # which tells Transformers the loss


_BINARY = functools.partial(Cells, "binary_cross_entropy")

HEADS: dict[HeadName, Offer] = {
    None: Offer(None, None),
    "classify": Offer("sequence", CrossEntropy, 2),
    "mlm": Offer("masked_lm", CrossEntropy),
    "multilabel": Offer("sequence", _BINARY, 2, "multi_label_classification"),
    "regress": Offer("sequence", functools.partial(Cells, "squared_error"), 1, "regression"),
    "tag": Offer("tokens", CrossEntropy, 2),
    "rerank": Offer("sequence", _BINARY, 1),
    "embed": Offer(None, Ranking),  # the bare model to Transformers; embedding.py has the rest
}


def stored_head(stored: Mapping[str, Any], family: Family) -> HeadName:
    """What the model that a config.json describes was trained for, whoever trained it."""
    kind = stored_kind(stored, family)
    if kind != "sequence":
        return next(name for name, offer in HEADS.items() if offer.kind == kind)
    single = len(stored_labels(stored)) == 1
    for name, offer in HEADS.items():
        if offer.problem_type and offer.problem_type == stored.get("problem_type"):
            return name
    return "rerank" if single else "classify"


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
    names = _given_labels(head, num_labels, label_names)
    if head == "rerank" and len(names) > 1:
        raise ValueError(f"num_labels: got {len(names)}, expected 1 for head='rerank'")
    return names


def _given_labels(head: HeadName, num_labels: object, label_names: Any) -> tuple[str, ...]:
    if not HEADS[head].labels:
        if num_labels is not None or label_names is not None:
            raise ValueError(
                f"head: got {head!r} with num_labels or label_names, expected one such as 'classify'"
            )
        return ()
    if label_names is None:
        return default_labels(HEADS[head].labels if num_labels is None else num_labels)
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
