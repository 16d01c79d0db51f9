"""PEFT's LoRA layers as plain weights: x Wᵀ + s · (x Aᵀ) Bᵀ is x (W + s · B A)ᵀ.

The sum is made anew in each pass, so autograd turns its gradient into those of A and B.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ._refusals import is_intercepted, refuse, refuse_module


def is_lora(kind: type) -> bool:
    return kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ == "Linear"


def _plain(name: str, module: Any, *kinds: type) -> Any:
    if type(module) not in kinds or is_intercepted(module):
        refuse_module(name, module, type(module) in kinds)
    return module


def _adapters(name: str, layer: Any) -> list[tuple[nn.Linear, nn.Linear, float]]:
    """A, B and s of each adapter that the layer's own forward would add."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    if layer.disable_adapters or layer.merged:
        return []
    found = []
    for adapter in layer.active_adapters:
        if adapter not in layer.lora_A:
            continue
        if adapter in layer.lora_variant:
            refuse(name, f"a {type(layer.lora_variant[adapter]).__name__}", "plain LoRA, without use_dora")
        dropout = _plain(f"{name}.lora_dropout", layer.lora_dropout[adapter], nn.Identity, nn.Dropout)
        if type(dropout) is nn.Dropout and dropout.training and dropout.p:
            refuse("lora_dropout", f"{dropout.p} in training, which no merged weight can give", "0")
        down = _plain(f"{name}.lora_A", layer.lora_A[adapter], nn.Linear)
        up = _plain(f"{name}.lora_B", layer.lora_B[adapter], nn.Linear)
        found.append((down, up, layer.scaling[adapter]))
    return found


def merged(name: str, layer: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of the linear layer that computes the same."""
    base = _plain(f"{name}.base_layer", layer.base_layer, nn.Linear)
    weight, bias = base.weight, base.bias
    adapters = _adapters(name, layer)
    if not adapters:
        return weight, bias
    own, wide = weight.dtype, torch.promote_types(weight.dtype, torch.float32)
    with torch.autocast(weight.device.type, enabled=False):  # so that the sum is rounded only once
        for down, up, scale in adapters:
            weight = torch.addmm(weight.to(wide), up.weight.to(wide), down.weight.to(wide), alpha=scale)
            if up.bias is not None:
                bias = (scale * up.bias + (0 if bias is None else bias)).to(own)
    return weight.to(own), bias
