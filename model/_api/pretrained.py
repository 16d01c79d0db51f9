"""What a `Bert` takes from a model folder beside its weights, and the config.json that it writes back."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rawkernels._checks import as_choice

from .._families import family_of
from .._families._family import CLASS_SUFFIXES
from .._hub import folder as hub
from .._hub.contents import travelling_files
from .._hub.download import take_hub_options
from .._hub.sentence import SentenceModel
from .._network.steps import Scores
from .config import BertConfig, check_supported, config_from_json
from .heads import HEADS, HeadName, checked_labels, default_labels, stored_head, stored_kind, stored_labels
from .stored_weights import has_head

_OUTDATED_KEYS = (
    *("id2label", "label2id", "num_labels", "torch_dtype", "transformers_version", "_name_or_path"),
    "auto_map",  # it names code, which is not saved
)
_TASK_KEYS = "problem_type", "sentence_transformers", "sbert_ce_default_activation_function"
_AUTOMATIC: dict[object, HeadName] = {"sequence": "classify", "masked_lm": "mlm"}


class Pretrained(NamedTuple):
    folder: Path
    config: BertConfig
    head: HeadName
    label_names: tuple[str, ...]
    skipped: tuple[str, ...]  # weights that the folder may have, but for other labels
    settings: dict[str, Any]  # those of its config.json that still hold
    files: dict[Path, bytes]  # that are saved again as they are
    sentence: SentenceModel | None  # for the "embed" head


def open_pretrained(
    name_or_folder: str | os.PathLike[str],
    head: object,
    num_labels: int | None,
    label_names: Sequence[str] | None,
    overrides: dict[str, Any],
) -> Pretrained:
    """The weights are fetched last, once all else is known to be in order."""
    options = take_hub_options(overrides)
    folder = hub.model_folder(name_or_folder, weights=False, **options)
    stored = hub.read_json(folder / hub.CONFIG)
    config = config_from_json(stored, overrides)
    family = family_of(config.model_type)
    kind = stored_kind(stored, family)
    automatic = head == "auto" and num_labels is None and label_names is None
    if head == "auto":
        head = _AUTOMATIC.get(kind) if automatic else "classify"
    chosen = as_choice("head", head, tuple(HEADS))
    offer = HEADS[chosen]
    check_supported(stored, family.supported_by_head.get(offer.kind, {}), f" for head={chosen!r}")

    labels, keeps_scores = checked_labels(chosen, num_labels, label_names), False
    trained_for = stored_head(stored, family) if offer.labels else None
    if offer.labels and offer.kind == kind:
        known = stored_labels(stored)
        # A head that gives one number takes over no list of classes.
        fits = offer.labels > 1 or len(known) == 1 or chosen == trained_for
        if fits and label_names is None and num_labels in (None, len(known)):
            labels = known
        keeps_scores = known in (labels, default_labels(len(labels)))
    skipped = (Scores.WEIGHT, Scores.BIAS) if offer.labels and not keeps_scores else ()
    same_task = keeps_scores and (
        automatic or chosen == trained_for or (chosen, len(labels)) == ("classify", 1)
    )
    outdated = _OUTDATED_KEYS if same_task else (*_OUTDATED_KEYS, *_TASK_KEYS)
    settings = {key: value for key, value in stored.items() if key not in outdated}

    # A download's folder is named after its commit, and the branch may have moved meanwhile.
    options["revision"] = folder.name
    folder = hub.model_folder(name_or_folder, **options)
    if automatic and chosen == "mlm" and not has_head(folder, family, offer.kind):
        chosen = None  # some embedding models still name the class that they were pretrained in
    sentence = SentenceModel.load(folder, config.hidden_size) if chosen == "embed" else None
    files = travelling_files(folder, chosen)
    return Pretrained(folder, config, chosen, labels, skipped, settings, files, sentence)


def config_to_json(
    config: BertConfig, head: HeadName, label_names: tuple[str, ...], settings: dict[str, Any]
) -> dict[str, Any]:
    family, offer = family_of(config.model_type), HEADS[head]
    stored = {key: value for key, value in settings.items() if key not in family.aliases}
    stored |= family.to_json(config)
    stored["architectures"] = [family.class_prefix + CLASS_SUFFIXES[offer.kind]]
    if offer.problem_type:
        stored["problem_type"] = offer.problem_type
    if offer.labels:
        stored["id2label"] = dict(enumerate(label_names))
        stored["label2id"] = {name: i for i, name in enumerate(label_names)}
    return stored
