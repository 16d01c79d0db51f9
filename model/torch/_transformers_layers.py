"""Reading a Transformers encoder layer: its block, its parameters, and whether it is still plain.

Layers are read on every call, so later changes to a model are either followed or refused.
"""

import functools
import operator
from typing import Any, NamedTuple

from torch import Tensor, nn

from rawkernels._records import Activation

from .._adapters.binding import block_text
from .._layers.block import Block, FeedForward, NormKind
from ._lora import is_lora, merged
from ._refusals import is_intercepted, refuse, refuse_module
from ._transformers_attention import rate
from ._transformers_families import LayerPaths, is_transformers_own

Parts = list[tuple[Tensor, ...]]  # tensors, each as its blocks of rows

_ACTIVATIONS: dict[str, Activation] = {
    "GELUActivation": "gelu_erf",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}
_LEAVES = {nn.Linear, nn.LayerNorm, nn.Dropout, nn.Identity}
_requires_grad = operator.attrgetter("requires_grad")


class LayerReading(NamedTuple):
    block: str
    dropout: bool
    frozen: str  # the names of the block's tensors that need no gradient, between spaces
    parameters: Parts  # all of them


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


def _linear(name: str, module: Any) -> tuple[Tensor, Tensor | None]:
    if type(module) is nn.Linear:
        return module.weight, module.bias
    if not is_lora(type(module)):
        refuse_module(name, module, is_known=False)
    return merged(name, module)


def _norm(name: str, module: Any) -> tuple[NormKind, float, Parts]:
    """Its kind, its epsilon and its tensors."""
    if "variance_epsilon" in vars(module):
        return "rms", module.variance_epsilon, [(module.weight,)]
    if type(module) is not nn.LayerNorm:
        refuse_module(name, module, is_known=False)
    gain, shift = module.weight, module.bias
    if gain is None:
        refuse(name, "a norm without a gain", "one with")
    return (
        ("unshifted", module.eps, [(gain,)]) if shift is None else ("layer", module.eps, [(gain,), (shift,)])
    )


def _branch(
    name: str, modules: dict[str, Any], first: tuple[str, ...], last: str
) -> tuple[Parts, Parts, bool]:
    """The tensors of a branch's two products, and whether they have biases: if one has, zeros fill in."""
    pairs = [_linear(f"{name}.{path}", modules[path]) for path in (*first, last)]
    weights = tuple([weight for weight, _ in pairs])
    if all(bias is None for _, bias in pairs):
        return [weights[:-1]], [weights[-1:]], False
    biases = tuple([weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in pairs])
    return [weights[:-1], biases[:-1]], [weights[-1:], biases[-1:]], True


@functools.cache
def _described(
    block: Block, qkv_parts: int, inner_parts: int
) -> tuple[str, list[str], list[tuple[int, ...]]]:
    """Its text, its tensors' names, and the shapes of their blocks of rows."""
    parts = {"inter_": [block.feed_forward.columns // inner_parts] * inner_parts}
    if qkv_parts == 3:
        parts["attn_qkv"] = list(block.qkv_columns)
    shapes = [
        (rows, *rest)
        for name, (whole, *rest) in block.shapes.items()
        for rows in parts.get(name[:-1], [whole])
    ]
    return block_text(block), list(block.shapes), shapes


def read_layer(name: str, layer: nn.Module, paths: LayerPaths, fp8: bool = False) -> LayerReading:
    modules = _checked_modules(name, layer, paths.activation)
    attention = paths.read_attention(name, modules[paths.attention])
    qkv, attention_output, attention_biased = _branch(name, modules, paths.qkv, paths.attention_output)
    inner, output, biased = _branch(name, modules, paths.inner, paths.output)
    hidden, inner_size = output[0][0].shape
    if not paths.pre_norm and attention.heads * attention.head_size != attention_output[0][0].shape[0]:
        refuse(name, "pruned heads", "heads that fill the hidden size")

    normed = not paths.pre_norm or type(modules[paths.outer_norm]) is not nn.Identity
    norm_paths = paths.middle_norm, *[paths.outer_norm] * normed, *paths.head_norms
    norms = [_norm(f"{name}.{path}", modules[path]) for path in norm_paths]
    (kind, eps, middle), outer, heads = norms[0], norms[1 : 1 + normed], norms[1 + normed :]
    if any(other[:2] != (kind, eps) for other in norms):
        refuse(name, "norms of two kinds or epsilons", "one")
    parameters = [
        *qkv,
        *(gain for _, _, (gain,) in heads),
        *attention_output,
        *middle,
        *inner,
        *output,
        *(outer[0][2] if outer else ()),
    ]

    activation = _ACTIVATIONS.get(type(modules.get(paths.activation)).__name__)
    if activation is None:
        refuse("hidden_act", repr(operator.attrgetter(paths.activation)(layer)), "SiLU or a form of GELU")
    dropouts = paths.attention_output_dropout, paths.output_dropout, paths.gate_dropout
    first_rate, last_rate, gate_rate = (rate(modules[path]) if path else 0.0 for path in dropouts)
    highest = max(attention.dropout, attention.relative_dropout, first_rate, last_rate, gate_rate)
    if highest >= 1:
        refuse(name, "a dropout rate of 1", "one below that")

    attention = attention._replace(output_dropout=first_rate, biased=attention_biased, normed=normed)
    feed_forward = FeedForward(inner_size, activation, last_rate, biased, paths.gated, gate_rate)
    block = Block(hidden, attention, feed_forward, paths.pre_norm, eps, norm=kind, fp8=fp8)
    text, names, expected = _described(block, len(paths.qkv), len(paths.inner))
    shapes = [tensor.shape for blocks in parameters for tensor in blocks]
    if shapes != expected:  # joined into one flat tensor, they could go unseen
        refuse(name, f"parameters of shapes {[list(shape) for shape in shapes]}", "ones that fit together")
    pairs = zip(names, parameters, strict=True)
    frozen = " ".join([key for key, blocks in pairs if not any(map(_requires_grad, blocks))])
    return LayerReading(text, highest > 0, frozen, parameters)
