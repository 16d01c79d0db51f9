"""A family: how a config.json becomes embeddings, blocks and heads, and what their tensors are called.

A family runs nothing. docs/extending.md shows how to add one.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeAlias

from .._layers.block import Block
from .._network.architecture import Architecture
from .._network.embeddings import Embeddings
from .._network.head import Head
from .._network.positions import Positions
from .._network.readouts import EACH_TOKEN, FIRST_TOKEN, Readout
from .._network.steps import Step
from ._config import LAYER_FLAGS, OPTIONAL, Config, head_size, key_value_heads

#: The heads that Transformers has classes for. None is the bare model.
HeadKind: TypeAlias = Literal["sequence", "tokens", "masked_lm"] | None

#: From our stem of a weight and its bias, or a table's name, to the modules of Transformers that it joins.
Modules: TypeAlias = Mapping[str, str | tuple[str, ...]]

CLASS_SUFFIXES: dict[HeadKind, str] = {
    None: "Model",
    "sequence": "ForSequenceClassification",
    "tokens": "ForTokenClassification",
    "masked_lm": "ForMaskedLM",
}

#: `Family.supported` for keys that Transformers reads whatever the model.
SUPPORTED_BY_ALL: Mapping[str, Any] = {
    "quantization_config": None,
    "per_layer_config": {},
    "configuration_files": None,  # it would read one of those in place of config.json
    "transformers_weights": "model.safetensors",
}


class Family(ABC):
    # Its config.json
    class_prefix: ClassVar[str]  # of its classes in Transformers
    defaults: ClassVar[Mapping[str, Any]] = {}  # of fields that a file leaves out, where they are not BERT's
    keys: ClassVar[Mapping[str, str]] = {}  # of fields that a file calls otherwise
    #: Those of `keys` whose own name a file may use too, and then wins.
    aliases: ClassVar[tuple[str, ...]] = ()
    constants: ClassVar[Mapping[str, Any]] = {}  # fields that it has no key for, and their only values
    optional: ClassVar[Mapping[str, Any]] = {}  # those of `OPTIONAL` that it has, and what None becomes
    poolings: ClassVar[tuple[str, ...]] = ()  # the choices of `classifier_pooling`
    #: Keys that would change the result, and what we compute.
    supported: ClassVar[Mapping[str, Any]] = {**SUPPORTED_BY_ALL, "is_causal": False}
    supported_by_head: ClassVar[Mapping[HeadKind, Mapping[str, Any]]] = {
        "masked_lm": {"tie_word_embeddings": True}
    }
    supported_from_scratch: ClassVar[Mapping[str, Any]] = {}  # the same for the starting weights
    pretraining_head: ClassVar[HeadKind] = "masked_lm"  # what we read of its class `ForPreTraining`

    # Its tokenizer
    tokenizer_class: ClassVar[str]  # for a folder that names none
    ignores_named_tokenizer: ClassVar[bool] = False  # as Transformers does for some

    # Training's defaults
    rate: ClassVar[float] = 5e-5  # for fine-tuning, at a hidden size of 768
    pretraining_length: ClassVar[int | None] = None  # of masked LM's sequences, if not the model's limit

    #: If it has kernels that BERT lacks, the fields of a small model with which `rawkernels check` runs them.
    sample: ClassVar[Mapping[str, Any] | None] = None

    # Its tensors
    body: ClassVar[str]  # the prefix of all but a head's, in a model that has one
    embedding_modules: ClassVar[Modules]
    layer_module: ClassVar[str]  # which a layer's number follows
    layer_modules: ClassVar[Modules]
    final_modules: ClassVar[Modules] = {}
    head_modules: ClassVar[Mapping[HeadKind, Modules]]

    def respell(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """A config.json with each setting under its key of `saved_keys`. It may refuse a setting too."""
        return stored

    def check(self, config: Config) -> None:
        """That fields which are each in order also fit together."""
        heads, hidden = config.num_attention_heads, config.hidden_size
        if config.head_dim is None and hidden % heads:
            raise ValueError(
                f"num_attention_heads: got {heads}, expected a divisor of hidden_size, which is {hidden}"
            )
        if heads % key_value_heads(config):
            raise ValueError(
                f"num_key_value_heads: got {config.num_key_value_heads}, expected a divisor of"
                f" num_attention_heads, which is {heads}"
            )
        if config.rope_theta and head_size(config) % 2:
            name = "num_attention_heads" if config.head_dim is None else "head_dim"
            raise ValueError(
                f"{name}: got heads of {head_size(config)} values, expected an even size for rotary positions"
            )

    def embeddings(self, config: Config) -> Embeddings:
        return Embeddings(
            words=config.vocab_size,
            positions=config.max_position_embeddings,
            types=config.type_vocab_size,
            width=config.hidden_size,
            hidden=config.hidden_size,
            eps=config.layer_norm_eps,
            dropout=config.hidden_dropout_prob,
            pad=config.pad_token_id,
        )

    def positions(self, config: Config) -> Positions:
        return Positions()

    @abstractmethod
    def block(self, config: Config, depth: int) -> Block: ...

    def readout(self, config: Config) -> Readout:
        """How the sequence head gets its rows."""
        return FIRST_TOKEN

    @abstractmethod
    def sequence_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        """The steps after the `readout`."""

    @abstractmethod
    def token_head(self, config: Config, labels: int) -> tuple[Step, ...]: ...

    @abstractmethod
    def masked_lm_head(self, config: Config) -> tuple[Step, ...]: ...

    def pooler(self, config: Config) -> tuple[Step, ...]:
        """What the bare model stores beside its layers. It is saved again, but not run."""
        return ()

    def head(self, config: Config, kind: HeadKind, labels: int) -> Head:
        hidden = config.hidden_size
        if kind == "sequence":
            return Head(hidden, self.readout(config), self.sequence_head(config, labels))
        if kind == "tokens":
            return Head(hidden, EACH_TOKEN, self.token_head(config, labels))
        if kind == "masked_lm":
            return Head(hidden, EACH_TOKEN, self.masked_lm_head(config))
        return Head(hidden, EACH_TOKEN, idle=self.pooler(config))

    def architecture(self, config: Config, head: Head) -> Architecture:
        blocks = tuple(self.block(config, depth) for depth in range(config.num_hidden_layers))
        return Architecture(
            self.embeddings(config), blocks, head, config.initializer_range, self.positions(config)
        )

    def lengthened(self, config: Config, length: int | None) -> dict[str, Any]:
        """The changes with which `config` takes `length` tokens, as Transformers' model does without any."""
        if (length or 0) <= config.max_position_embeddings or self.embeddings(config).learns_positions:
            return {}
        return {"max_position_embeddings": length}

    def fine_tuning_rate(self, config: Config) -> float:
        """Adam's. Narrow models take larger steps."""
        return min(self.rate * (768 / config.hidden_size) ** 2, 10 * self.rate)

    @property
    def saved_keys(self) -> dict[str, str]:
        """For each field that its config.json holds, the key there."""
        absent = {*LAYER_FLAGS, *self.constants, *set(OPTIONAL) - set(self.optional)}
        names = (field.name for field in dataclasses.fields(Config) if field.name not in absent)
        return {name: self.keys.get(name, name) for name in names}

    def to_json(self, config: Config) -> dict[str, Any]:
        return {key: getattr(config, name) for name, key in self.saved_keys.items()}

    def tensor_names(self, ours: str, kind: HeadKind) -> tuple[str, ...]:
        """The tensors of Transformers whose rows make up one of ours."""
        *part, name = ours.split(".")
        body = "" if kind is None else self.body
        if part[0] == "head":
            prefix, modules = "", self.head_modules[kind]
        elif part[0] == "layers":
            prefix, modules = f"{body}{self.layer_module}.{part[1]}.", self.layer_modules
        else:
            prefix, modules = body, self.final_modules if part[0] == "final" else self.embedding_modules
        stem, suffix = (
            (name, "weight") if name in modules else (name[:-1], {"w": "weight", "b": "bias"}[name[-1]])
        )
        found = modules[stem]
        return tuple(
            f"{prefix}{module}.{suffix}" for module in ([found] if isinstance(found, str) else found)
        )
