"""The Transformers models that `patch` takes: where each family keeps its modules."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._layers.block import SelfAttention
from . import _transformers_attention as attention
from . import _transformers_positions as positions
from ._transformers_positions import Places, Positions

Arguments = Mapping[str, Any]


class LayerPaths(NamedTuple):
    """The modules of a layer, by their paths from it. The weights of several in a tuple are joined."""

    attention: str
    read_attention: Callable[[str, Any], SelfAttention]
    qkv: tuple[str, ...]
    attention_output: str
    attention_output_dropout: str | None
    middle_norm: str
    inner: tuple[str, ...]
    activation: str
    output: str
    output_dropout: str | None
    outer_norm: str
    pre_norm: bool = False
    gated: bool = False
    gate_dropout: str | None = None
    head_norms: tuple[str, ...] = ()


class MaskedLMHead(NamedTuple):
    transform: Callable[[Any, Tensor], Tensor]  # from the model's hidden states to the decoder's input
    decoder: str
    holders: tuple[str, ...] = ()  # modules that do no more than call those two
    applies: Callable[[Any], bool] = lambda model: True  # if not, a setting has chosen another head
    has_loss_function: bool = False  # it calls the model's `loss_function`


_BERT_LAYER = LayerPaths(
    attention="attention.self",
    read_attention=attention.bert,
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    attention_output_dropout="attention.output.dropout",
    middle_norm="attention.output.LayerNorm",
    inner=("intermediate.dense",),
    activation="intermediate.intermediate_act_fn",
    output="output.dense",
    output_dropout="output.dropout",
    outer_norm="output.LayerNorm",
)
_DISTILBERT_LAYER = LayerPaths(
    attention="attention",
    read_attention=attention.bert,
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_output_dropout=None,
    middle_norm="sa_layer_norm",
    inner=("ffn.lin1",),
    activation="ffn.activation",
    output="ffn.lin2",
    output_dropout="ffn.dropout",
    outer_norm="output_layer_norm",
)
_MPNET_LAYER = _BERT_LAYER._replace(
    attention="attention.attn",
    read_attention=attention.mpnet,
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output="attention.attn.o",
    attention_output_dropout="attention.dropout",
    middle_norm="attention.LayerNorm",
)
_DEBERTA_LAYER = _BERT_LAYER._replace(
    read_attention=attention.deberta, qkv=tuple(f"{path}_proj" for path in _BERT_LAYER.qkv)
)
_MODERNBERT_LAYER = LayerPaths(
    attention="attn",
    read_attention=attention.modernbert,
    qkv=("attn.Wqkv",),
    attention_output="attn.Wo",
    attention_output_dropout="attn.out_drop",
    middle_norm="mlp_norm",
    inner=("mlp.Wi",),
    activation="mlp.act",
    output="mlp.Wo",
    output_dropout=None,
    outer_norm="attn_norm",
    pre_norm=True,
    gated=True,
    gate_dropout="mlp.drop",
)
_EUROBERT_LAYER = LayerPaths(
    attention="self_attn",
    read_attention=attention.eurobert,
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.o_proj",
    attention_output_dropout=None,
    middle_norm="post_attention_layernorm",
    inner=("mlp.gate_proj", "mlp.up_proj"),
    activation="mlp.act_fn",
    output="mlp.down_proj",
    output_dropout=None,
    outer_norm="input_layernorm",
    pre_norm=True,
    gated=True,
)
_QWEN3_LAYER = _EUROBERT_LAYER._replace(
    read_attention=attention.qwen3, head_norms=("self_attn.q_norm", "self_attn.k_norm")
)


def _embed_with(*names: str) -> Callable[[Any, Arguments], Any]:
    """The `embeddings` module, given the ids or their vectors, and these arguments."""
    names = "input_ids", "inputs_embeds", *names
    return lambda encoder, arguments: encoder.embeddings(**{name: arguments.get(name) for name in names})


_embed_bert = _embed_with("token_type_ids", "position_ids")


def _embed_electra(encoder: Any, arguments: Arguments) -> Any:
    embedded = _embed_bert(encoder, arguments)
    return encoder.embeddings_project(embedded) if hasattr(encoder, "embeddings_project") else embedded


def _embed_distilbert(encoder: Any, arguments: Arguments) -> Any:
    tokens, positions = (
        (arguments.get("input_ids"), arguments.get("inputs_embeds")),
        arguments.get("position_ids"),
    )
    return encoder.embeddings(*tokens) if positions is None else encoder.embeddings(*tokens, positions)


def _embed_deberta(encoder: Any, arguments: Arguments) -> Any:
    names = "input_ids", "inputs_embeds", "token_type_ids", "position_ids"
    return encoder.embeddings(
        **{name: arguments.get(name) for name in names}, mask=arguments.get("attention_mask")
    )


def _embed_llama(encoder: Any, arguments: Arguments) -> Any:
    given = arguments.get("inputs_embeds")
    return encoder.embed_tokens(arguments["input_ids"]) if given is None else given


def _deberta_at_padding(layer: Any, x: Tensor, y: Tensor, real: Tensor) -> Tensor:
    """A layer's output `y` with DeBERTa's values at padding, where a query weighs all positions alike.

    Its embeddings there are zeros, so all the padding of a sequence has one state.
    """
    state = x[torch.arange(len(x), device=x.device), real.int().argmin(1)]
    attended = layer.attention.output(layer.attention.self.value_proj(x.mean(1)), state)
    state = layer.output(layer.intermediate(attended), attended)
    return y.where(real[..., None], state[:, None].to(y.dtype))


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


_MODERNBERT_HEAD = MaskedLMHead(
    lambda model, x: model.head(x),
    "decoder",
    applies=lambda model: not model.sparse_prediction,
    has_loss_function=True,
)
_EUROBERT_HEAD = MaskedLMHead(lambda model, x: x, "lm_head", has_loss_function=True)
_TOKEN_HEADS = "ForMaskedLM", "ForTokenClassification"


class Family(NamedTuple):
    """The defaults are what most share with BERT."""

    name: str  # how its classes' names start
    masked_lm: MaskedLMHead | None
    embed: Callable[[Any, Arguments], Tensor] = _embed_bert
    layers: str = "encoder.layer"
    layer: LayerPaths = _BERT_LAYER
    output: str = "BaseModelOutputWithPoolingAndCrossAttentions"
    reading_heads: tuple[str, ...] = _TOKEN_HEADS  # their arguments say which tokens they read
    positions: Callable[[Any, SelfAttention, Places], Positions] = positions.absolute
    final_norm: str | None = None
    at_padding: Callable[[Any, Tensor, Tensor, Any], Tensor] | None = None  # where masked keys do not give it
    causal: bool = False
    counts_distances: bool = False  # by a window or relative positions
    counts_layers: bool = False  # it runs only the first `config.num_hidden_layers`
    takes_4d_mask: bool = True  # if not, one would replace a window or the causal mask, or be misread
    oldest: tuple[int, int] = (4, 57)  # of Transformers' versions

    @property
    def is_rotary(self) -> bool:
        return self.positions is positions.rotary


_EUROBERT = Family(
    "EuroBert",
    _EUROBERT_HEAD,
    _embed_llama,
    "layers",
    _EUROBERT_LAYER,
    "BaseModelOutput",
    positions=positions.rotary,
    final_norm="norm",
    counts_layers=True,
)
_FAMILIES = {
    "bert": Family("Bert", _BERT_HEAD, reading_heads=(*_TOKEN_HEADS, "ForPreTraining")),
    "roberta": Family("Roberta", _ROBERTA_HEAD),
    "xlm_roberta": Family("XLMRoberta", _ROBERTA_HEAD),
    "camembert": Family("Camembert", _ROBERTA_HEAD),
    "electra": Family(
        "Electra", _ELECTRA_HEAD, _embed_electra, output="BaseModelOutputWithPastAndCrossAttentions"
    ),
    "distilbert": Family(
        "DistilBert",
        _DISTILBERT_HEAD,
        _embed_distilbert,
        "transformer.layer",
        _DISTILBERT_LAYER,
        "BaseModelOutput",
    ),
    "mpnet": Family(
        "MPNet",
        _ROBERTA_HEAD,
        _embed_with("position_ids"),
        layer=_MPNET_LAYER,
        output="BaseModelOutputWithPooling",
        positions=positions.mpnet,
        counts_distances=True,
    ),
    "deberta_v2": Family(
        "DebertaV2",
        _BERT_HEAD._replace(applies=lambda model: model.legacy),
        _embed_deberta,
        layer=_DEBERTA_LAYER,
        output="BaseModelOutput",
        positions=positions.deberta,
        at_padding=_deberta_at_padding,
        counts_distances=True,
        takes_4d_mask=False,
    ),
    "modernbert": Family(
        "ModernBert",
        _MODERNBERT_HEAD,
        _embed_with(),
        "layers",
        _MODERNBERT_LAYER,
        "BaseModelOutput",
        positions=positions.rotary,
        final_norm="final_norm",
        counts_distances=True,
        takes_4d_mask=False,
        oldest=(5, 0),
    ),
    "eurobert": _EUROBERT,
    "qwen3": _EUROBERT._replace(
        name="Qwen3",
        masked_lm=None,
        layer=_QWEN3_LAYER,
        output="BaseModelOutputWithPast",
        reading_heads=("ForSequenceClassification", "ForTokenClassification"),
        causal=True,
        takes_4d_mask=False,
    ),
}

#: By the module that defines a family's classes.
FAMILIES = {f"transformers.models.{name}.modeling_{name}": family for name, family in _FAMILIES.items()}
_GENERIC_HEADS = "transformers.modeling_layers"  # from which Qwen3's inherit their `forward`


def is_transformers_own(kind: type) -> bool:
    return kind.__module__ in FAMILIES


def _family_or_none(kind: Any) -> Family | None:
    source = kind.forward.__module__
    if source != _GENERIC_HEADS:
        return FAMILIES.get(source)
    return next((FAMILIES[base.__module__] for base in kind.__mro__ if is_transformers_own(base)), None)


def family_of(module: Any) -> Family:
    """Of a module that has a `role`."""
    family = _family_or_none(type(module))
    assert family
    return family


def role_of(module: Any) -> str:
    """The name of the Transformers class whose `forward` the module has, without its family; or ""."""
    if (family := _family_or_none(type(module))) is None:
        return ""
    name: str = type(module).forward.__qualname__.partition(".")[0]
    return name.removeprefix(family.name).removeprefix("Generic")
