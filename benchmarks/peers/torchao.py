"""The lean BERT with torchao's FP8 products in its layers, compiled and in one graph like the others."""

from collections.abc import Mapping

from torch import Tensor, nn

from .. import inputs
from ..inputs import DROPOUT, Shape
from ..worker import Bench, Loop
from . import formulas
from .pytorch import training_step
from .tensors import put, put_all, put_scored


def _converted(bench: Bench, weights: Mapping[str, Tensor]) -> nn.ModuleDict:
    """One layer's products, with a scale for each tensor: torchao's default recipe, and its fastest."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    linears = nn.ModuleDict()
    for stem in "attn_qkv", "attn_o", "inter_", "output_":
        outputs, columns = weights[f"{stem}w"].shape
        linear = linears[stem] = nn.Linear(columns, outputs, device="meta")
        linear.weight, linear.bias = (nn.Parameter(weights[stem + part]) for part in "wb")
    convert_to_float8_training(linears, config=Float8LinearConfig(emulate=bench.smoke))
    return linears


def masked_lm_step(bench: Bench, shape: Shape, kernel: str) -> Loop:
    shape = shape.scaled(bench.smoke)
    ids, labels = inputs.masked_batch(shape)
    arguments = put(bench, ids), *put_scored(bench, labels), shape.heads, DROPOUT
    ends = put_all(bench, formulas.masked_lm_ends(shape), "float32")
    stack = put_all(bench, inputs.stack_weights(shape, "float32"), "float32")
    layers, parameters = [], [*ends.values()]
    for weights in formulas.split_layers(stack, shape.layers):
        linears = _converted(bench, weights)
        norms = {name: tensor for name, tensor in weights.items() if name[:-1] not in linears}
        layers.append(norms | dict(linears))
        parameters += [*norms.values(), *linears.parameters()]
    return training_step(bench, kernel, parameters, formulas.masked_lm, ends, layers, *arguments)
