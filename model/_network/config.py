"""What defines a BERT, under the names that Transformers uses."""

import os
import reprlib
from collections import Counter
from collections.abc import Mapping, Set, Sized
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias

from rawkernels._checks import as_choice, as_integer, as_number

from .._core.limits import MAX_HIDDEN, MAX_INNER, MAX_LAYERS, MAX_ROWS
from .._hub.download import HUB_OPTIONS
from .._hub.folder import CONFIG, model_folder, read_json
from .._layers.config import LayerConfig

Head: TypeAlias = Literal["classify", "mlm"] | None

_CLASS_PREFIXES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
_CLASS_SUFFIXES = {None: "Model", "classify": "ForSequenceClassification", "mlm": "ForMaskedLM"}
_GELU_FORMS: dict[str, Literal["tanh", "erf"]] = {
    "gelu": "erf",
    "gelu_python": "erf",
    "gelu_new": "tanh",
    "gelu_fast": "tanh",
    "gelu_pytorch_tanh": "tanh",
}
_LARGEST = {
    "vocab_size": MAX_ROWS,
    "hidden_size": MAX_HIDDEN,
    "num_hidden_layers": MAX_LAYERS,
    "num_attention_heads": MAX_HIDDEN,
    "intermediate_size": MAX_INNER,
    "max_position_embeddings": MAX_ROWS,
    "type_vocab_size": MAX_ROWS,
}
_LAYER_FLAGS = "normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint", "stochastic_mode"

#: Settings of Transformers that would change the result, and the only values that we compute.
_FIXED: dict[str, object] = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
}


@dataclass(frozen=True)
class BertConfig:
    """The defaults are BERT-base. The last four flags are `LayerConfig`'s, and are not saved."""

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None  # None follows hidden_dropout_prob
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0
    model_type: str = "bert"  # or "roberta" or "xlm-roberta"
    normalize_invertible: bool = False
    gelu_checkpoint: bool = False
    attn_dropout_checkpoint: bool = False
    stochastic_mode: bool = False

    def __post_init__(self) -> None:
        as_choice("model_type", self.model_type, tuple(_CLASS_PREFIXES))
        as_choice("hidden_act", self.hidden_act, tuple(_GELU_FORMS))
        checked: dict[str, float] = {
            name: as_integer(name, getattr(self, name), 1, most) for name, most in _LARGEST.items()
        }
        for name in "hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout":
            if name != "classifier_dropout" or self.classifier_dropout is not None:
                checked[name] = as_number(name, getattr(self, name), 0, below=1)
        checked["initializer_range"] = as_number("initializer_range", self.initializer_range, 0)
        checked["layer_norm_eps"] = as_number("layer_norm_eps", self.layer_norm_eps, above=0)
        if self.pad_token_id is not None or self.is_roberta:
            checked["pad_token_id"] = as_integer("pad_token_id", self.pad_token_id, 0, self.vocab_size - 1)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        as_integer("max_position_embeddings", self.max_position_embeddings, self.first_position + 1)
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"num_attention_heads: got {self.num_attention_heads}, "
                f"expected a divisor of hidden_size, which is {self.hidden_size}"
            )
        layer_config(self)

    @property
    def is_roberta(self) -> bool:
        """XLM-R is one too."""
        return self.model_type != "bert"

    @property
    def first_position(self) -> int:
        return (self.pad_token_id or 0) + 1 if self.is_roberta else 0

    @property
    def max_length(self) -> int:
        """The most tokens that a sequence may have."""
        return self.max_position_embeddings - self.first_position

    @classmethod
    def from_pretrained(cls, name_or_folder: str | os.PathLike[str], **overrides: Any) -> "BertConfig":
        """The configuration of a Hugging Face model, as in `Bert.from_pretrained`. No weights are fetched."""
        options = {name: overrides.pop(name) for name in HUB_OPTIONS if name in overrides}
        folder = model_folder(name_or_folder, weights=False, **options)
        return config_from_json(read_json(folder / CONFIG), overrides)


def layer_config(config: BertConfig) -> LayerConfig:
    return LayerConfig(
        config.hidden_size,
        config.num_attention_heads,
        config.intermediate_size,
        config.attention_probs_dropout_prob,
        config.hidden_dropout_prob,
        config.layer_norm_eps,
        pre_layer_norm=False,
        gelu=_GELU_FORMS[config.hidden_act],
        **{name: getattr(config, name) for name in _LAYER_FLAGS},
    )


def config_from_json(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> BertConfig:
    """From the contents of config.json. Whatever we would compute differently is refused by name."""
    names = [field.name for field in fields(BertConfig)]
    for name in overrides.keys() - names:
        raise TypeError(f"{name}: got an unknown argument, expected a field of BertConfig")
    # The first BERT checkpoints name no type.
    kind = stored.get("model_type", "bert" if "num_hidden_layers" in stored else None)
    as_choice("model_type", kind, tuple(_CLASS_PREFIXES))
    for name, supported in _FIXED.items():
        if stored.get(name) not in (None, supported):
            raise ValueError(f"{name}: got {stored[name]!r} in {CONFIG}, expected {supported!r}")
    defaults: dict[str, Any] = {} if kind == "bert" else {"pad_token_id": 1}
    read = {name: stored[name] for name in names if name in stored and name not in overrides}
    try:
        return BertConfig(**defaults | read | dict(overrides))
    except (TypeError, ValueError) as error:
        if str(error).partition(":")[0] not in read:
            raise
        raise ValueError(f"{CONFIG}: {error}") from None


def config_to_json(config: BertConfig, head: Head, label_names: tuple[str, ...]) -> dict[str, Any]:
    stored = {f.name: getattr(config, f.name) for f in fields(config) if f.name not in _LAYER_FLAGS}
    stored["architectures"] = [_CLASS_PREFIXES[config.model_type] + _CLASS_SUFFIXES[head]]
    if head == "classify":
        stored["id2label"] = dict(enumerate(label_names))
        stored["label2id"] = {name: i for i, name in enumerate(label_names)}
    return stored


def stored_head(stored: Mapping[str, Any]) -> Head:
    names = stored.get("architectures") or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"architectures: got {reprlib.repr(names)} in {CONFIG}, expected a list of names")
    architecture = "".join(names)
    if architecture.endswith(_CLASS_SUFFIXES["classify"]):
        return "classify"
    return "mlm" if architecture.endswith((_CLASS_SUFFIXES["mlm"], "ForPreTraining")) else None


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


def checked_labels(head: Head, num_labels: object, label_names: Any) -> tuple[str, ...]:
    """A model's label names, from whichever of the two arguments the user gave."""
    if head != "classify":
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
