"""A run's labels: those that it takes over from the model that it starts from, and their weights."""

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawkernels._checks import as_number

from .._api.bert import Bert
from .._api.heads import HEADS, HeadName, stored_head, stored_labels
from .._api.stored_weights import stored_weights
from .._core.messages import InputError, counted, log
from .._data.files import Origin
from .._families import family_of
from .._hub.folder import CONFIG, read_json
from .._network.losses import CrossEntropy
from .._network.steps import Scores


def trained_for(folder: Path) -> HeadName:
    stored = read_json(folder / CONFIG)
    return stored_head(stored, family_of(stored.get("model_type", "bert")))


def trained_labels(folder: Path | None, head: HeadName) -> tuple[str, ...]:
    """Those of the folder's head, if it has the same form as `head`."""
    if folder is None or not HEADS[head].labels or HEADS[trained_for(folder)].kind != HEADS[head].kind:
        return ()
    return stored_labels(read_json(folder / CONFIG))


def chosen_labels(names: Sequence[str], known: Sequence[str], keep: bool) -> tuple[str, ...]:
    """The data's `names`: in the order of the model's if they are the same, and after those with `keep`."""
    if keep or sorted(known) == sorted(names):
        return (*known, *(name for name in names if name not in known))
    return tuple(names)


def start_from_trained_rows(bert: Bert, keep: bool) -> None:
    """Give a new head the trained rows of its labels, where the model had them all or must `keep` them."""
    if bert.source is None:
        return
    before, known = trained_for(bert.source), trained_labels(bert.source, bert.head)
    if before not in (None, "mlm", bert.head):
        log.warning(f"The model was trained for --task {before}, and this run is --task {bert.head}")
    if not (bert.initialized and bert.label_names):
        return
    shared = [name for name in bert.label_names if name in known]
    if shared and (keep or len(shared) == bert.num_labels):
        shapes = {Scores.WEIGHT: (len(known), bert.grads[Scores.WEIGHT].shape[1]), Scores.BIAS: (len(known),)}
        state = bert.state_dict()
        stored = dict(stored_weights(bert.source, shapes, bert.config, HEADS[bert.head].kind))
        for name, rows in stored.items():
            state[name][[bert.label_names.index(label) for label in shared]] = rows[
                list(map(known.index, shared))
            ]
        bert.load_state_dict({name: state[name] for name in stored}, strict=False)
        if dropped := [name for name in known if name not in shared]:
            log.warning(
                f"The data lacks {counted(len(dropped), 'label')} of the model's, so the new one loses "
                f"{reprlib.repr(dropped)}; --keep-labels keeps them"
            )
    elif known:
        advice = "; --keep-labels adds the new labels to it instead" if shared else ""
        log.warning(f"The model's head is for other labels, {reprlib.repr(known)}, so it is replaced{advice}")
    else:
        purpose = "these labels" if bert.num_labels > 1 else bert.head
        log.info(f"The model has no head for {purpose}, so it gets a new one")


def check_known(origin: Origin, labels: Sequence[str], uses: Iterable[tuple[int, str]]) -> None:
    known = set(labels)
    for line, name in uses:
        if name not in known:
            raise origin.error(
                line, f"the label {name!r:.80} is not among the model's, {reprlib.repr(labels)}"
            )


def class_weights(given: Any, labels: Sequence[str], balanced: NDArray[Any]) -> NDArray[np.float64]:
    """`--class-weights` for each label. One that it does not name has 1."""
    if given == "balanced":
        return balanced
    weights = np.ones(len(labels))
    for name, weight in _named_weights(given).items():
        if str(name) not in labels:
            raise InputError(f"--class-weights: got {name!r:.80}, expected one of {reprlib.repr(labels)}")
        weights[labels.index(str(name))] = as_number(f"--class-weights: {name}", weight, above=0, maximum=1e6)
    return weights


def _named_weights(given: Any) -> Mapping[Any, Any]:
    try:
        if given.lstrip().startswith("{"):
            return dict(json.loads(given))
        pairs = (part.rsplit("=", 1) for part in given.split(","))
        return {name.strip(): float(weight) for name, weight in pairs}
    except (ValueError, AttributeError):
        raise InputError(
            f"--class-weights: got {given!r:.80}, expected balanced, NAME=WEIGHT,... or a JSON object"
        ) from None


def weighted_cross_entropy(given: Any, labels: Sequence[str], targets: NDArray[Any]) -> CrossEntropy:
    """Where it is balanced, each class that occurs counts as much as any other."""
    counts = np.bincount(targets[targets >= 0], minlength=len(labels))
    balanced = np.where(counts > 0, counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1), 1.0)
    return CrossEntropy(len(labels), class_weights(given, labels, balanced))
