"""What each family's attention learns of positions, taken from the model's own modules and buffers."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layers.block import SelfAttention
from ._refusals import is_intercepted, refuse, refuse_module


class Positions(NamedTuple):
    """The operator's arguments of these names. The table follows the layers in its `weights`."""

    positions: Tensor | None = None
    frequencies: Tensor | None = None
    table: Tensor | None = None


class Places(NamedTuple):
    """Where the tokens of a batch are."""

    of_tokens: Tensor | None  # int32, if the model has rotary positions
    max_length: int
    device: torch.device


def _distances(max_length: int, device: torch.device | None = None) -> Tensor:
    """A query's place less a key's, in the order of `Attention`'s arrays by distance."""
    return torch.arange(-max_length, max_length, device=device)


def absolute(encoder: Any, attention: SelfAttention, places: Places) -> Positions:
    return Positions()


def rotary(encoder: Any, attention: SelfAttention, places: Places) -> Positions:
    module, prefix = encoder.rotary_emb, ""
    is_own = type(module).__module__ == type(encoder).forward.__module__
    if not is_own or is_intercepted(module):
        refuse_module("rotary_emb", module, is_own)
    kind = module.rope_type
    if isinstance(kind, dict):  # ModernBERT has one for each type of layer
        layer_type = "full_attention" if attention.window is None else "sliding_attention"
        kind, prefix = kind[layer_type], f"{layer_type}_"
    if kind != "default":
        refuse("rope_type", repr(kind), "'default'")
    if (scaling := getattr(module, f"{prefix}attention_scaling")) != 1:
        refuse("rotary_emb", f"an attention scaling of {scaling}", "1")
    return Positions(places.of_tokens, getattr(module, f"{prefix}inv_freq").to(places.device, torch.float32))


def mpnet(encoder: Any, attention: SelfAttention, places: Places) -> Positions:
    buckets = encoder.encoder.relative_position_bucket(-_distances(places.max_length, places.device))
    return Positions(table=encoder.encoder.relative_attention_bias(buckets))


@functools.cache  # it is made on the host, and a captured graph may hold on to it
def _deberta_rows(buckets: int, reach: int, rows: int, max_length: int, device: torch.device) -> Tensor:
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    with torch.inference_mode(False):
        distances = _distances(max_length, torch.device("cpu"))
        if buckets > 0:
            distances = make_log_bucket_position(distances, buckets, reach)
        return (distances + rows // 2).to(device, torch.int32)


def deberta(encoder: Any, attention: SelfAttention, places: Places) -> Positions:
    stack, rows = encoder.encoder, attention.relative_rows
    if stack.conv is not None:
        refuse("conv_kernel_size", "a convolution", "0, as in DeBERTa-v3")
    if encoder.z_steps > 1:
        refuse("z_steps", str(encoder.z_steps), "0")
    buckets = stack.position_buckets, stack.max_relative_positions
    row_of_distance = _deberta_rows(*buckets, rows, places.max_length, places.device)
    return Positions(row_of_distance, table=stack.get_rel_embedding()[:rows])
