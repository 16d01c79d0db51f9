"""`BertConfig`, for every family, and reading it from a config.json."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from rawkernels._checks import as_choice, as_flag, as_integer, as_number

from .._core.limits import MAX_HIDDEN, MAX_INNER, MAX_LAYERS, MAX_LENGTH, MAX_ROWS
from .._families import family_of
from .._families._config import ACTIVATIONS, LAYER_FLAGS, OPTIONAL, Config, head_size
from .._families._family import Family
from .._hub.download import take_hub_options
from .._hub.folder import CONFIG, model_folder, read_json
from .._network.embeddings import Embeddings

_LARGEST = {
    "vocab_size": MAX_ROWS,
    "hidden_size": MAX_HIDDEN,
    "num_hidden_layers": MAX_LAYERS,
    "num_attention_heads": MAX_HIDDEN,
    "intermediate_size": MAX_INNER,
    "max_position_embeddings": MAX_ROWS,
    "type_vocab_size": MAX_ROWS,
    "embedding_size": MAX_HIDDEN,
    "num_key_value_heads": MAX_HIDDEN,
    "head_dim": MAX_HIDDEN,
    "local_attention": MAX_LENGTH,
    "global_attn_every_n_layers": MAX_LAYERS,
}
_DROPOUTS = (
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "classifier_dropout",
    "mlp_dropout",
    "pooler_dropout",
)
_FLAGS = *LAYER_FLAGS, *(name for name in OPTIONAL if name.endswith("_bias")), "tie_word_embeddings"
_MAY_BE_NONE = {"classifier_dropout", "pad_token_id", *OPTIONAL}


def _checked(name: str, value: object, family: Family) -> object:
    if name in _LARGEST:
        return as_integer(name, value, 1, _LARGEST[name])
    if name in _DROPOUTS:
        return as_number(name, value, 0, below=1)
    if name in ("position_buckets", "max_relative_positions"):
        return as_integer(name, value, -1, MAX_LENGTH)
    if name in _FLAGS:
        return as_flag(name, value)
    if name == "initializer_range":
        return as_number(name, value, 0)
    if name == "layer_norm_eps":
        return as_number(name, value, above=0)
    if name in ("rope_theta", "local_rope_theta"):
        return as_number(name, value, 1)
    if name in ("hidden_act", "classifier_activation"):
        return as_choice(name, value, tuple(ACTIVATIONS))
    return as_choice(name, value, family.poolings) if name == "classifier_pooling" else value


@dataclass(frozen=True)
class BertConfig(Config):
    """A model of any family, under the names that Transformers gives BERT's settings, and BERT-base's sizes.

    `normalize_invertible` and the four flags after it are `LayerConfig`'s, and are not saved.
    The fields after those belong to some families only; docs/families.md lists them.
    """

    def __post_init__(self) -> None:
        family = family_of(self.model_type)
        constants = {name: None for name in OPTIONAL if name not in family.optional} | dict(family.constants)
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in constants:
                if value not in (constants[name], field.default):
                    raise ValueError(
                        f"{name}: got {value!r}, expected {constants[name]} for {self.model_type}"
                    )
                value = constants[name]
            elif value is not None or name not in _MAY_BE_NONE:
                value = _checked(name, value, family)
            else:
                value = family.optional.get(name)
            object.__setattr__(self, name, value)
        if self.pad_token_id is not None or self.is_roberta:
            pad = as_integer("pad_token_id", self.pad_token_id, 0, self.vocab_size - 1)
            object.__setattr__(self, "pad_token_id", pad)
        as_integer("max_position_embeddings", self.max_position_embeddings, self.first_position + 1)
        as_integer("head_dim", head_size(self), 0, MAX_HIDDEN // self.num_attention_heads)
        family.check(self)

    @property
    def _embeddings(self) -> Embeddings:
        return family_of(self.model_type).embeddings(self)

    @property
    def is_roberta(self) -> bool:
        """Whether positions pass over the padding token, as those of XLM-R and CamemBERT do too."""
        return self._embeddings.positions_skip_padding

    @property
    def first_position(self) -> int:
        return self._embeddings.first_position

    @property
    def max_length(self) -> int:
        """The most tokens that a sequence may have."""
        return self._embeddings.max_length

    @classmethod
    def from_pretrained(cls, name_or_folder: str | os.PathLike[str], **overrides: Any) -> "BertConfig":
        """The configuration of a Hugging Face model, as in `Bert.from_pretrained`. No weights are fetched."""
        folder = model_folder(name_or_folder, weights=False, **take_hub_options(overrides))
        return config_from_json(read_json(folder / CONFIG), overrides)


def dropout_fields(config: BertConfig) -> list[str]:
    """The rates that its family has."""
    return [name for name in _DROPOUTS if name in family_of(config.model_type).saved_keys]


def check_supported(stored: Mapping[str, Any], settings: Mapping[str, Any], note: str = "") -> None:
    for key, supported in settings.items():
        if stored.get(key) not in (None, supported):
            raise ValueError(f"{key}: got {stored[key]!r} in {CONFIG}, expected {supported!r}{note}")


def config_from_json(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], from_scratch: bool = False
) -> BertConfig:
    """From the contents of config.json. Whatever we would compute differently is refused by name."""
    for name in overrides.keys() - {field.name for field in fields(BertConfig)}:
        raise TypeError(f"{name}: got an unknown argument, expected a field of BertConfig")
    # The first BERT checkpoints name no type.
    family = family_of(stored.get("model_type", "bert" if "num_hidden_layers" in stored else None))
    check_supported(stored, family.supported)
    check_supported(stored, family.supported_from_scratch if from_scratch else {})
    stored = family.respell(stored)
    keys = family.saved_keys | {
        name: name for name in LAYER_FLAGS if name != "fp8"
    }  # only the caller opts in
    keys |= {name: name for name in family.aliases if name in stored}
    read = {name: stored[key] for name, key in keys.items() if key in stored and name not in overrides}
    try:
        return BertConfig(**{**family.defaults, **read, **overrides})
    except (TypeError, ValueError) as error:
        name, _, fault = str(error).partition(":")
        if name not in read:
            raise
        raise ValueError(f"{CONFIG}: {keys[name]}:{fault}") from None
