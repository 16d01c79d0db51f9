"""Reading a Transformers encoder layer: its configuration, its parameters, and whether it is still plain.

Layers are read on every call, so later changes to a model are either followed or refused.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from .._adapters.binding import block_text
from .._layers.config import LayerConfig, block_of, parameter_shapes

_GELU_FORMS = {
    "GELUActivation": "erf",
    "GELUTanh": "tanh",
    "PytorchGELUTanh": "tanh",
    "NewGELUActivation": "tanh",
    "FastGELUActivation": "tanh",
    "AccurateGELUActivation": "tanh",
}
_PLAIN_MODULES = {nn.Linear, nn.LayerNorm, nn.Dropout}
_FAMILIES = tuple(
    f"transformers.models.{name}.modeling_{name}" for name in ("bert", "roberta", "xlm_roberta")
)


class LayerReading(NamedTuple):
    config: str
    dropout: bool
    parameters: list[tuple[Tensor, ...]]  # the twelve, each as its blocks of rows


def refuse(name: str, got: str, expected: str) -> NoReturn:
    raise ValueError(f"patch cannot honour {name}: got {got}, expected {expected}")


def from_family(kind: Any) -> bool:
    """Whether a class or function is Transformers' own, for BERT, RoBERTa or XLM-R."""
    return kind.__module__ in _FAMILIES


def _descendants(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, in a third of the time."""
    pending: list[tuple[str, Any]] = [(name, module)]
    for path, member in pending:
        yield path, member
        pending += [(f"{path}.{child}", value) for child, value in member._modules.items()]


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling `module` does more than its class's `forward`, beside Transformers' own recording."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    hooks = module._forward_hooks.values()
    return "forward" in vars(module) or any(
        not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks
    )


@functools.cache
def _config(*fields: Any) -> str:
    *sizes_and_rates, gelu = fields
    return block_text(block_of(LayerConfig(*sizes_and_rates, pre_layer_norm=False, gelu=gelu)))  # type: ignore[misc]


@functools.cache
def _shapes(hidden: int, inner: int) -> list[tuple[int, ...]]:
    """Of the blocks in `LayerReading.parameters`."""
    _, _, *rest = parameter_shapes(LayerConfig(hidden, 1, inner)).values()
    return [*[(hidden, hidden)] * 3, *[(hidden,)] * 3, *rest]


def read_layer(name: str, layer: Any) -> LayerReading:
    for path, module in _descendants(name, layer):
        kind = type(module)
        if kind not in _PLAIN_MODULES and not from_family(kind) and not path.endswith("act_fn"):
            refuse(path, f"a {kind.__module__}.{kind.__name__}", "Transformers' own module")
        if is_intercepted(module):
            refuse(path, "a module with hooks, which the fused layers would skip", "none")

    attention, first, last = layer.attention.self, layer.attention.output, layer.output
    intermediate = layer.intermediate
    activation = intermediate.intermediate_act_fn
    gelu = _GELU_FORMS.get(type(activation).__name__)
    if gelu is None:
        refuse("hidden_act", repr(activation), "a form of GELU")
    rates = [site.dropout.p if site.dropout.training else 0.0 for site in (first, last)]
    norms = first.LayerNorm, last.LayerNorm
    if rates[0] != rates[1] or norms[0].eps != norms[1].eps:
        refuse(name, "two hidden dropout rates or two norm epsilons", "one of each")

    projections = attention.query, attention.key, attention.value
    parameters = [tuple(p.weight for p in projections), tuple(p.bias for p in projections)]
    for module in (first.dense, norms[0], intermediate.dense, last.dense, norms[1]):
        parameters += [(module.weight,), (module.bias,)]
    if any(block is None for blocks in parameters for block in blocks):
        refuse(name, "a module without a bias or a gain", "both")
    inner, hidden = parameters[6][0].shape
    heads, head_size = attention.num_attention_heads, attention.attention_head_size
    if heads * head_size != hidden:
        refuse(name, "pruned heads", "heads that fill the hidden size")
    if not math.isclose(attention.scaling, head_size**-0.5):
        refuse(name, f"an attention scaling of {attention.scaling}", "1 / √(head size)")
    if attention.is_causal:
        refuse(name, "causal attention", "none")
    shapes = [block.shape for blocks in parameters for block in blocks]
    if shapes != _shapes(hidden, inner):  # joined into one flat tensor, they could go unseen
        refuse(name, f"parameters of shapes {[list(shape) for shape in shapes]}", "ones that fit together")
    attention_rate = attention.dropout.p if attention.training else 0.0  # it reads only the module's rate
    config = _config(hidden, heads, inner, attention_rate, rates[0], norms[0].eps, gelu)
    return LayerReading(config, bool(attention_rate or rates[0]), parameters)
