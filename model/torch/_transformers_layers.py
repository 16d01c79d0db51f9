"""Reading a Transformers encoder layer: its block, its parameters, and whether it is still plain.

Layers are read on every call, so later changes to a model are either followed or refused.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

from torch import Tensor, nn

from rawkernels._records import Activation

from .._adapters.binding import block_text
from .._layers.block import Block, FeedForward, SelfAttention
from ._lora import is_lora, merged
from ._refusals import is_intercepted, refuse, refuse_module
from ._transformers_families import LayerPaths, is_transformers_own

_ACTIVATIONS: dict[str, Activation] = {
    "GELUActivation": "gelu_erf",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
}
_LEAVES = {nn.Linear, nn.LayerNorm, nn.Dropout}
_requires_grad = operator.attrgetter("requires_grad")


class LayerReading(NamedTuple):
    block: str
    dropout: bool
    frozen: str  # the names of the block's tensors that need no gradient, between spaces
    parameters: list[tuple[Tensor, ...]]  # all of them, each as its blocks of rows


def _checked_modules(name: str, layer: nn.Module, activation: str) -> dict[str, Any]:
    """All that the layer holds, by path. `named_modules` would take three times as long."""
    found: dict[str, Any] = {}
    holders: list[tuple[str, Any]] = [("", layer)]
    if not is_transformers_own(type(layer)) or is_intercepted(layer):
        refuse_module(name, layer, is_transformers_own(type(layer)))
    for prefix, holder in holders:
        for child, module in holder._modules.items():
            path, kind = prefix + child, type(module)
            found[path] = module
            if kind not in _LEAVES and path != activation:
                if is_transformers_own(kind):
                    holders.append((f"{path}.", module))
                elif not is_lora(kind):
                    refuse_module(f"{name}.{path}", module, is_known=False)
            if is_intercepted(module):
                refuse_module(f"{name}.{path}", module, is_known=True)
    return found


def _rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0


def _read_attention(name: str, attention: Any, hidden: int) -> tuple[int, float]:
    """Its heads and its dropout rate. Transformers 4 lacks some attributes."""
    own = vars(attention)
    heads, head_size = own.get("num_attention_heads") or own["n_heads"], own["attention_head_size"]
    if heads * head_size != hidden:
        refuse(name, "pruned heads", "heads that fill the hidden size")
    if "scaling" in own and not math.isclose(own["scaling"], head_size**-0.5):
        refuse(name, f"an attention scaling of {own['scaling']}", "1 / √(head size)")
    if own.get("is_causal"):
        refuse(name, "causal attention", "none")
    if "scaling" not in own and "dropout_prob" not in own:  # only version 4's eager form calls its dropout
        return heads, _rate(attention.dropout)
    return heads, own.get("dropout_prob", attention.dropout.p) if attention.training else 0.0


@functools.cache
def _described(block: Block) -> tuple[str, list[str], list[tuple[int, ...]]]:
    """Its text, its tensors' names, and the shapes of their blocks of rows."""
    _, _, *rest = block.shapes.values()
    qkv = [(block.hidden, block.hidden)] * 3 + [(block.hidden,)] * 3
    return block_text(block), list(block.shapes), [*qkv, *rest]


def read_layer(name: str, layer: nn.Module, paths: LayerPaths) -> LayerReading:
    modules = _checked_modules(name, layer, paths.activation)

    def weight_and_bias(path: str) -> tuple[Tensor, Tensor]:
        module = modules[path]
        weight, bias = (
            (module.weight, module.bias) if type(module) in _LEAVES else merged(f"{name}.{path}", module)
        )
        if weight is None or bias is None:
            refuse(name, "a module without a bias or a gain", "both")
        return weight, bias

    parameters = list(zip(*map(weight_and_bias, paths.qkv), strict=True))
    for path in paths.attention_output, paths.middle_norm, paths.inner, paths.output, paths.outer_norm:
        weight, bias = weight_and_bias(path)
        parameters += [(weight,), (bias,)]
    shapes = [tensor.shape for blocks in parameters for tensor in blocks]
    inner, hidden = parameters[6][0].shape

    activation = _ACTIVATIONS.get(type(modules.get(paths.activation)).__name__)
    if activation is None:
        refuse("hidden_act", repr(operator.attrgetter(paths.activation)(layer)), "a form of GELU")
    eps = modules[paths.middle_norm].eps
    if eps != modules[paths.outer_norm].eps:
        refuse(name, "two norm epsilons", "one")
    heads, attention_rate = _read_attention(name, modules[paths.attention], hidden)
    first_rate = _rate(modules[paths.attention_output_dropout]) if paths.attention_output_dropout else 0.0
    last_rate = _rate(modules[paths.output_dropout])
    if max(attention_rate, first_rate, last_rate) >= 1:
        refuse(name, "a dropout rate of 1", "one below that")

    attention, feed_forward = (
        SelfAttention(heads, attention_rate, first_rate),
        FeedForward(inner, activation, last_rate),
    )
    text, names, expected = _described(Block(hidden, attention, feed_forward, False, eps))
    if shapes != expected:  # joined into one flat tensor, they could go unseen
        refuse(name, f"parameters of shapes {[list(shape) for shape in shapes]}", "ones that fit together")
    pairs = zip(names, parameters, strict=True)
    frozen = " ".join([key for key, blocks in pairs if not any(map(_requires_grad, blocks))])
    return LayerReading(text, bool(attention_rate or first_rate or last_rate), frozen, parameters)
