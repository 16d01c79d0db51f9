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
from .._network.readouts import EACH_TOKEN, FIRST_TOKEN
from .._network.steps import Step
from ._config import LAYER_FLAGS, OPTIONAL, Config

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


class Family(ABC):
    # Its config.json
    class_prefix: ClassVar[str]  # of its classes in Transformers
    defaults: ClassVar[Mapping[str, Any]] = {}  # of fields that a file leaves out, where they are not BERT's
    keys: ClassVar[Mapping[str, str]] = {}  # of fields that a file calls otherwise
    aliases: ClassVar[
        tuple[str, ...]
    ] = ()  # those of `keys` whose own name a file may use too, and then wins
    constants: ClassVar[Mapping[str, Any]] = {}  # fields that it has no key for, and their only values
    optional: ClassVar[tuple[str, ...]] = ()  # those of `OPTIONAL` that it has
    supported: ClassVar[Mapping[str, Any]] = {}  # keys that would change the result, and what we compute
    supported_from_scratch: ClassVar[Mapping[str, Any]] = {}  # the same for the starting weights
    pretraining_head: ClassVar[HeadKind] = "masked_lm"  # what we read of its class `ForPreTraining`

    # Its tensors
    body: ClassVar[str]  # the prefix of all but a head's, in a model that has one
    embedding_modules: ClassVar[Modules]
    layer_module: ClassVar[str]  # which a layer's number follows
    layer_modules: ClassVar[Modules]
    head_modules: ClassVar[Mapping[HeadKind, Modules]]

    @abstractmethod
    def embeddings(self, config: Config) -> Embeddings: ...

    @abstractmethod
    def block(self, config: Config, depth: int) -> Block: ...

    @abstractmethod
    def sequence_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        """The steps after the first token's hidden state."""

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
            return Head(hidden, FIRST_TOKEN, self.sequence_head(config, labels))
        if kind == "tokens":
            return Head(hidden, EACH_TOKEN, self.token_head(config, labels))
        if kind == "masked_lm":
            return Head(hidden, EACH_TOKEN, self.masked_lm_head(config))
        return Head(hidden, EACH_TOKEN, idle=self.pooler(config))

    def architecture(self, config: Config, head: Head) -> Architecture:
        blocks = tuple(self.block(config, depth) for depth in range(config.num_hidden_layers))
        return Architecture(self.embeddings(config), blocks, head, config.initializer_range)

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
            prefix, modules = body, self.embedding_modules
        stem, suffix = (
            (name, "weight") if name in modules else (name[:-1], {"w": "weight", "b": "bias"}[name[-1]])
        )
        found = modules[stem]
        return tuple(
            f"{prefix}{module}.{suffix}" for module in ([found] if isinstance(found, str) else found)
        )
