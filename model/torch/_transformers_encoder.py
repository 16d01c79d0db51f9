"""A patched encoder's forward pass: the fused layers, between its own embeddings and its last norm."""

import functools
import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from rawkernels._checks import check_shape

from .._adapters.binding import parse_block
from ._fp8 import scales_of
from ._operator import compute_dtype, flatten_weights, run_layers
from ._packing import Batch, Packing, read_batch
from ._refusals import is_intercepted, refuse
from ._transformers_families import Arguments, family_of, is_transformers_own
from ._transformers_layers import LayerReading, read_layer
from ._transformers_positions import Places

_UNSUPPORTED = "encoder_hidden_states", "past_key_values", "cache", "head_mask", "cu_seq_lens_q"

#: While a head runs: its encoder, and its reading of the batch, which knows the labels.
_HEADS_BATCH: ContextVar[tuple[Any, Batch | None]] = ContextVar("heads_batch", default=(None, None))


def _option(model: Any, arguments: Arguments, name: str) -> Any:
    value = arguments.get(name)
    return getattr(model.config, name, None) if value is None else value


def _layers(encoder: Any) -> list[Any]:
    family = family_of(encoder)
    holder = family.layers.rpartition(".")[0]
    if holder and (not is_transformers_own(type(stack := getattr(encoder, holder))) or is_intercepted(stack)):
        refuse(holder, "a replaced module or one with hooks", "Transformers' own")
    layers = list(encoder.get_submodule(family.layers))
    return layers[: encoder.config.num_hidden_layers] if family.counts_layers else layers


def _read_layers(encoder: Any, arguments: Arguments) -> list[LayerReading]:
    family = family_of(encoder)
    for name in ("is_decoder", "add_cross_attention", "output_attentions"):
        if _option(encoder, arguments, name):
            refuse(name, "True", "False")
    if (causal := arguments.get("is_causal")) is None:
        causal = getattr(encoder.config, "is_causal", family.causal)  # None there counts as false
    if bool(causal) != family.causal:
        refuse("is_causal", str(causal), str(family.causal))
    if family.causal and arguments.get("use_cache"):
        refuse("use_cache", "True", "False")
    # Some published ModernBERTs store this setting, which only BERT and its near kin read.
    positions = getattr(encoder.config, "position_embedding_type", "absolute")
    if positions != "absolute" and not family.is_rotary:
        refuse("position_embedding_type", repr(positions), "'absolute'")
    for name in _UNSUPPORTED:
        if arguments.get(name) is not None:
            refuse(name, "a value", "None")
    fp8 = vars(encoder).get("fp8", False) and encoder.training
    layers = enumerate(_layers(encoder))
    return [read_layer(f"{family.layers}.{i}", each, family.layer, fp8) for i, each in layers]


@torch.no_grad()
def check_encoder(encoder: Any) -> None:
    """Refuse now what every call would refuse."""
    places = Places(None, 1, next(encoder.parameters()).device)
    for block in {reading.block for reading in _read_layers(encoder, {})}:
        family_of(encoder).positions(encoder, parse_block(block).attention, places)


def batch_of(encoder: Any, arguments: Arguments, labels: Tensor | None = None) -> Batch:
    ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if (ids is None) == (embeddings is None):
        raise ValueError("input_ids: expected exactly one of input_ids and inputs_embeds")
    family, tokens = family_of(encoder), arguments["input_ids" if embeddings is None else "inputs_embeds"]
    shape, mask, positions = tokens.shape[:2], arguments.get("attention_mask"), arguments.get("position_ids")
    if isinstance(mask, dict):
        refuse("attention_mask", "one for each type of layer", "a single tensor")
    if mask is not None:
        mask = mask.to(tokens.device)
        if mask.ndim != 4:
            check_shape("attention_mask", mask, shape)
        elif not family.takes_4d_mask:
            refuse("attention_mask", "a 4-D one", f"[batch, sequence] for {family.name}")
    elif positions is not None and bool((positions.diff() != 1).any()):  # may mean several texts in a row
        refuse("position_ids", "positions that jump, and no attention_mask", "a mask that says who sees whom")
    labels = None if labels is None else labels.reshape(shape)
    return read_batch(mask, labels, encoder.skip_padding, not family.causal, family.counts_distances)


def run_on(batch: Batch, encoder: Any, forward: Callable[..., Any], arguments: Arguments) -> Any:
    """Call `forward`, in which `encoder` will see the batch in this way."""
    token = _HEADS_BATCH.set((encoder, batch))
    try:
        return forward(**arguments, return_dict=True)
    finally:
        _HEADS_BATCH.reset(token)


def _places(arguments: Arguments, embedded: Tensor, packing: Packing | None, rotary: bool) -> Places:
    (sequences, length, _), positions = embedded.shape, None
    if rotary:
        given = arguments.get("position_ids")
        positions = torch.arange(length, device=embedded.device) if given is None else given
        positions = positions.to(embedded.device, torch.int32).expand(sequences, length)
        positions = packing.pack(positions) if packing else positions.flatten()
    return Places(positions, packing.max_length if packing else length, embedded.device)


def encode(encoder: Any, arguments: Arguments) -> Any:
    from transformers import modeling_outputs

    family, readings = family_of(encoder), _read_layers(encoder, arguments)
    owner, batch = _HEADS_BATCH.get()
    if batch is None or owner is not encoder:
        batch = batch_of(encoder, arguments)
    embedded, layers = family.embed(encoder, arguments), _layers(encoder)
    packing, mask, dtype = batch.packing, batch.mask, compute_dtype(embedded)
    x = (packing.pack(embedded) if packing else embedded).to(dtype)
    offsets, max_length = (packing.offsets, packing.max_length) if packing else (None, 0)
    places = _places(arguments, embedded, packing, family.is_rotary)
    at_padding = family.at_padding if mask is not None else None

    def run(x: Tensor, depths: list[int]) -> Tensor:
        block, dropout, frozen, _ = readings[depths[0]]
        positions, frequencies, table = family.positions(encoder, parse_block(block).attention, places)
        tensors = [blocks for depth in depths for blocks in readings[depth].parameters]
        weights = flatten_weights(tensors if table is None else [*tensors, (table,)], dtype)
        scales = None
        if parse_block(block).fp8:
            scales = scales_of(encoder, len(readings), x.device)[depths[0] : depths[-1] + 1]
        tokens = mask, offsets, max_length
        y = run_layers(x, weights, block, dropout, *tokens, frozen, positions, frequencies, scales)
        return at_padding(layers[depths[0]], x, y, mask) if at_padding else y

    def padded(x: Tensor) -> Tensor:
        return (packing.unpack(x, embedded.shape) if packing else x).to(embedded.dtype)

    # Like layers run as one operator, which saves the host's time. They run one by one where each
    # output is wanted or amended, where each is checkpointed, or where ranks send gradients as they appear.
    wanted = _option(encoder, arguments, "output_hidden_states")
    keep_states = wanted is not None and wanted is not False
    checkpointed = [layer.training and getattr(layer, "gradient_checkpointing", False) for layer in layers]
    singly = (
        keep_states
        or at_padding
        or any(checkpointed)
        or (torch.distributed.is_available() and torch.distributed.is_initialized())
    )

    def kind(depth: int) -> object:
        block, dropout, frozen, _ = readings[depth]
        return depth if singly else (block, dropout, frozen)

    states = [embedded]
    for _, run_of in itertools.groupby(range(len(readings)), kind):
        depths = list(run_of)
        work = functools.partial(run, depths=depths)
        x = layers[depths[0]]._gradient_checkpointing_func(work, x) if checkpointed[depths[0]] else work(x)
        if keep_states:
            states.append(padded(x))
    if family.final_norm:
        x = getattr(encoder, family.final_norm)(x.to(embedded.dtype))

    outputs = {"last_hidden_state": (last := padded(x))}
    if getattr(encoder, "pooler", None) is not None:
        outputs["pooler_output"] = encoder.pooler(last)
    if keep_states:
        if _option(encoder, arguments, "tie_last_hidden_states") is not False:
            states[-1] = last
        outputs["hidden_states"] = _selected(states, wanted)
    return getattr(modeling_outputs, family.output)(**outputs)


def _selected(states: list[Tensor], wanted: Any) -> Any:
    """All hidden states, or those at the `wanted` indices with None for the others."""
    if wanted is True:
        return tuple(states)
    indices = [wanted] if isinstance(wanted, int) else wanted
    return tuple(
        state if i in indices or i - len(states) in indices else None for i, state in enumerate(states)
    )
