"""The Transformers models that `patch` takes: where each family keeps its modules."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

Arguments = Mapping[str, Any]


class LayerPaths(NamedTuple):
    """The modules of a post-norm layer, by their paths from it."""

    attention: str  # it has the head size, and the dropout of the attention weights
    qkv: tuple[str, str, str]
    attention_output: str
    attention_output_dropout: str | None
    middle_norm: str
    inner: str
    activation: str
    output: str
    output_dropout: str
    outer_norm: str


class MaskedLMHead(NamedTuple):
    transform: Callable[[Any, Tensor], Tensor]  # from the model's hidden states to the decoder's input
    decoder: str
    holders: tuple[str, ...] = ()  # modules that do no more than call those two


_BERT_LAYER = LayerPaths(
    attention="attention.self",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    attention_output_dropout="attention.output.dropout",
    middle_norm="attention.output.LayerNorm",
    inner="intermediate.dense",
    activation="intermediate.intermediate_act_fn",
    output="output.dense",
    output_dropout="output.dropout",
    outer_norm="output.LayerNorm",
)
_DISTILBERT_LAYER = LayerPaths(
    attention="attention",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_output_dropout=None,
    middle_norm="sa_layer_norm",
    inner="ffn.lin1",
    activation="ffn.activation",
    output="ffn.lin2",
    output_dropout="ffn.dropout",
    outer_norm="output_layer_norm",
)


def _embed_bert(encoder: Any, arguments: Arguments) -> Any:
    names = "input_ids", "token_type_ids", "position_ids", "inputs_embeds"
    return encoder.embeddings(**{name: arguments.get(name) for name in names})


def _embed_electra(encoder: Any, arguments: Arguments) -> Any:
    embedded = _embed_bert(encoder, arguments)
    return encoder.embeddings_project(embedded) if hasattr(encoder, "embeddings_project") else embedded


def _embed_distilbert(encoder: Any, arguments: Arguments) -> Any:
    tokens, positions = (
        (arguments.get("input_ids"), arguments.get("inputs_embeds")),
        arguments.get("position_ids"),
    )
    return encoder.embeddings(*tokens) if positions is None else encoder.embeddings(*tokens, positions)


_BERT_HEAD = MaskedLMHead(
    lambda model, x: model.cls.predictions.transform(x), "cls.predictions.decoder", ("cls", "cls.predictions")
)
_ROBERTA_HEAD = MaskedLMHead(
    lambda model, x: model.lm_head.layer_norm(functional.gelu(model.lm_head.dense(x))),
    "lm_head.decoder",
    ("lm_head",),
)
_ELECTRA_HEAD = MaskedLMHead(lambda model, x: model.generator_predictions(x), "generator_lm_head")
_DISTILBERT_HEAD = MaskedLMHead(
    lambda model, x: model.vocab_layer_norm(model.activation(model.vocab_transform(x))), "vocab_projector"
)


class Family(NamedTuple):
    """The defaults are what most share with BERT."""

    name: str  # how its classes' names start
    masked_lm: MaskedLMHead
    embed: Callable[[Any, Arguments], Tensor] = _embed_bert
    stack: str = "encoder"  # the module whose `layer` lists the layers
    layer: LayerPaths = _BERT_LAYER
    output: str = "BaseModelOutputWithPoolingAndCrossAttentions"
    token_heads: tuple[str, ...] = ("ForMaskedLM", "ForTokenClassification")  # these score any labelled token


_FAMILIES = {
    "bert": Family(
        "Bert", _BERT_HEAD, token_heads=("ForMaskedLM", "ForTokenClassification", "ForPreTraining")
    ),
    "roberta": Family("Roberta", _ROBERTA_HEAD),
    "xlm_roberta": Family("XLMRoberta", _ROBERTA_HEAD),
    "camembert": Family("Camembert", _ROBERTA_HEAD),
    "electra": Family(
        "Electra", _ELECTRA_HEAD, _embed_electra, output="BaseModelOutputWithPastAndCrossAttentions"
    ),
    "distilbert": Family(
        "DistilBert", _DISTILBERT_HEAD, _embed_distilbert, "transformer", _DISTILBERT_LAYER, "BaseModelOutput"
    ),
}

#: By the module that defines a family's classes.
FAMILIES = {f"transformers.models.{name}.modeling_{name}": family for name, family in _FAMILIES.items()}


def is_transformers_own(kind: type) -> bool:
    return kind.__module__ in FAMILIES


def family_of(module: Any) -> Family:
    """Of a module that has a `role`."""
    return FAMILIES[type(module).forward.__module__]


def role_of(module: Any) -> str:
    """The name of the Transformers class whose `forward` the module has, without its family; or ""."""
    forward = type(module).forward
    family = FAMILIES.get(forward.__module__)
    return "" if family is None else forward.__qualname__.partition(".")[0].removeprefix(family.name)
