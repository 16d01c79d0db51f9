"""`patch`: a Transformers BERT, RoBERTa or XLM-R on the fused layers.

A patched module's class becomes a subclass of the same name with another `forward`. Its submodules and
parameters stay as they are, and so does everything that saves, loads or wraps them.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rawkernels._checks import as_flag, check_shape

from ._operator import compute_dtype, flatten_weights, run_layers
from ._packing import Batch, read_batch
from ._transformers_layers import LayerReading, from_family, is_intercepted, read_layer, refuse

Model = TypeVar("Model", bound=nn.Module)
Forward = Callable[[Any, dict[str, Any]], Any]

_EMBEDDING_INPUTS = "input_ids", "token_type_ids", "position_ids", "inputs_embeds"
_UNSUPPORTED = "encoder_hidden_states", "past_key_values", "cache", "head_mask", "cu_seq_lens_q"
_BATCH = "rawkernels_batch"  # the keyword by which a head hands its reading of the batch to the encoder


def patch(model: Model, *, skip_padding: bool = True) -> Model:
    """Run every BERT, RoBERTa or XLM-R in `model` on the fused layers. Changes `model`, and returns it.

    Hidden states at skipped padding are zeros. Pass `skip_padding=False` if a head of your own reads
    them. What the fused layers cannot honour raises ValueError, here or in the call that asks for it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: got a {type(model).__name__}, expected a torch.nn.Module")
    skip_padding = as_flag("skip_padding", skip_padding)
    encoders = [module for module in model.modules() if _role(module) == "Model"]
    if not encoders:
        refuse("model", f"a {type(model).__name__}", "one that holds a Transformers BERT, RoBERTa or XLM-R")
    for encoder in encoders:
        _read_layers(encoder, {})
        if "forward" in vars(encoder):
            refuse("model", "one whose forward is already wrapped", "to be patched first")

    for encoder in encoders:
        vars(encoder)["skip_padding"] = skip_padding
    for module in model.modules():
        role = _role(module)
        if role in _FORWARDS and not hasattr(module, "_unpatched_class"):
            original: Any = type(module)
            module.__class__ = _patched_class(original, role)
        if role == "ForQuestionAnswering":  # its softmax runs over all positions, padding included
            vars(module.base_model)["skip_padding"] = False
    return model


def _role(module: nn.Module) -> str:
    """The name of the Transformers class whose `forward` the module has, without its family."""
    forward = type(module).forward
    owner = forward.__qualname__.partition(".")[0] if from_family(forward) else ""
    return owner.removeprefix("XLM").removeprefix("Roberta").removeprefix("Bert")


def _restore(original: type, role: str) -> Any:
    return object.__new__(_patched_class(original, role))


@functools.cache
def _patched_class(original: Any, role: str) -> Any:
    names = list(inspect.signature(original.forward).parameters)[1:-1]

    @functools.wraps(original.forward)  # Trainer picks a data set's columns by the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(
            _FORWARDS[role], self, dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)
        )

    def reduce(self: Any, protocol: int) -> Any:
        return _restore, (original, role), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_unpatched_class": original}
    members |= {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (original,), members)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(forward: Forward, model: Any, arguments: dict[str, Any]) -> Any:
    """Packing depends on the mask's values, so `torch.compile` leaves it alone."""
    return_dict = arguments.pop("return_dict", None)
    output = forward(model, arguments)
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _option(model: Any, arguments: dict[str, Any], name: str) -> Any:
    value = arguments.get(name)
    return getattr(model.config, name, None) if value is None else value


def _read_layers(encoder: Any, arguments: dict[str, Any]) -> list[LayerReading]:
    for name in ("is_decoder", "add_cross_attention", "is_causal", "output_attentions"):
        if _option(encoder, arguments, name):
            refuse(name, "True", "False")
    positions = getattr(encoder.config, "position_embedding_type", "absolute")
    if positions != "absolute":
        refuse("position_embedding_type", repr(positions), "'absolute'")
    for name in _UNSUPPORTED:
        if arguments.get(name) is not None:
            refuse(name, "a value", "None")
    if not from_family(type(encoder.encoder)) or is_intercepted(encoder.encoder):
        refuse("encoder", "a replaced module or one with hooks", "Transformers' own")
    return [read_layer(f"encoder.layer.{i}", layer) for i, layer in enumerate(encoder.encoder.layer)]


def _batch(encoder: Any, arguments: dict[str, Any], labels: Tensor | None = None) -> Batch:
    ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if (ids is None) == (embeddings is None):
        raise ValueError("input_ids: expected exactly one of input_ids and inputs_embeds")
    tokens: Any = ids if embeddings is None else embeddings
    shape, mask, positions = tokens.shape[:2], arguments.get("attention_mask"), arguments.get("position_ids")
    if mask is not None:
        mask = mask.to(tokens.device)
        if mask.ndim != 4:
            check_shape("attention_mask", mask, shape)
    elif positions is not None and bool((positions.diff() != 1).any()):  # may mean several texts in a row
        refuse("position_ids", "positions that jump, and no attention_mask", "a mask that says who sees whom")
    return read_batch(mask, None if labels is None else labels.reshape(shape), encoder.skip_padding)


def _encode(encoder: Any, arguments: dict[str, Any]) -> Any:
    from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

    readings = _read_layers(encoder, arguments)
    batch: Batch = arguments.get(_BATCH) or _batch(encoder, arguments)
    embedded = encoder.embeddings(**{name: arguments.get(name) for name in _EMBEDDING_INPUTS})
    packing, dtype = batch.packing, compute_dtype(embedded)
    x = (packing.pack(embedded) if packing else embedded).to(dtype)
    who_sees_whom = (None, packing.offsets, packing.max_length) if packing else (batch.mask,)

    def run(x: Tensor, group: list[LayerReading]) -> Tensor:
        weights = flatten_weights([blocks for layer in group for blocks in layer.parameters], dtype)
        return run_layers(x, weights, group[0].config, group[0].dropout, *who_sees_whom)

    def padded(x: Tensor) -> Tensor:
        return (packing.unpack(x, embedded.shape) if packing else x).to(embedded.dtype)

    # Like layers run as one operator, which saves the host's time. They run one by one where each
    # output is wanted, where each is checkpointed, or where ranks send gradients as they appear.
    wanted = _option(encoder, arguments, "output_hidden_states")
    keep_states = wanted is not None and wanted is not False
    layers = encoder.encoder.layer
    checkpointed = [layer.training and getattr(layer, "gradient_checkpointing", False) for layer in layers]
    singly = (
        keep_states
        or any(checkpointed)
        or (torch.distributed.is_available() and torch.distributed.is_initialized())
    )

    def kind(depth: int) -> object:
        config, dropout, parameters = readings[depth]
        return (
            depth
            if singly
            else (config, dropout, any(p.requires_grad for blocks in parameters for p in blocks))
        )

    states = [embedded]
    for _, run_of in itertools.groupby(range(len(readings)), kind):
        depths = list(run_of)
        work = functools.partial(run, group=[readings[depth] for depth in depths])
        x = layers[depths[0]]._gradient_checkpointing_func(work, x) if checkpointed[depths[0]] else work(x)
        if keep_states or depths[-1] == len(readings) - 1:
            states.append(padded(x))

    return BaseModelOutputWithPoolingAndCrossAttentions(
        last_hidden_state=states[-1],
        pooler_output=None if encoder.pooler is None else encoder.pooler(states[-1]),
        hidden_states=_selected(states, wanted) if keep_states else None,
    )


def _selected(states: list[Tensor], wanted: Any) -> Any:
    """All hidden states, or those at the `wanted` indices with None for the others."""
    if wanted is True:
        return tuple(states)
    indices = [wanted] if isinstance(wanted, int) else wanted
    return tuple(
        state if i in indices or i - len(states) in indices else None for i, state in enumerate(states)
    )


def _label_tokens(model: Any, arguments: dict[str, Any]) -> Any:
    """A head with a label for each token: padding that has a label cannot be skipped."""
    batch = _batch(model.base_model, arguments, arguments.get("labels"))
    return model._unpatched_class.forward(model, **arguments | {_BATCH: batch, "return_dict": True})


def _masked_lm(model: Any, arguments: dict[str, Any]) -> Any:
    """All logits are returned, but the loss and its gradient use only the labelled rows."""
    from transformers.modeling_outputs import MaskedLMOutput

    head = model.cls.predictions if hasattr(model, "cls") else model.lm_head
    decoder, labels = head.decoder, arguments.get("labels")
    bypassed = getattr(model, "cls", head), head, decoder
    if type(decoder) is not nn.Linear or not from_family(type(head)) or any(map(is_intercepted, bypassed)):
        return _label_tokens(model, arguments)  # the user's own head runs as it is
    batch = _batch(model.base_model, arguments, arguments.pop("labels", None))
    encoded = model.base_model(**arguments | {_BATCH: batch, "return_dict": True})
    hidden = encoded.last_hidden_state
    if hasattr(head, "transform"):
        hidden = head.transform(hidden)
    else:
        hidden = head.layer_norm(functional.gelu(head.dense(hidden)))

    # Products are several times slower on a vocabulary that leaves their rows unaligned.
    dtype, size = compute_dtype(hidden), decoder.weight.shape[0]
    weight = functional.pad(decoder.weight.to(dtype), (0, 0, 0, -size % 64))
    bias = None if decoder.bias is None else functional.pad(decoder.bias.to(dtype), (0, -size % 64))
    logits, loss = functional.linear(hidden, weight, bias)[..., :size], None
    if labels is not None:
        scores, targets = logits.flatten(0, 1), labels.to(logits.device).flatten()
        if batch.scored is not None:
            rows = hidden.flatten(0, 1).index_select(0, batch.scored)
            scores, targets = functional.linear(rows, weight, bias)[:, :size], targets[batch.scored]
        loss = functional.cross_entropy(scores, targets)
    return MaskedLMOutput(loss=loss, logits=logits, hidden_states=encoded.hidden_states)


_FORWARDS: dict[str, Forward] = {
    "Model": _encode,
    "ForMaskedLM": _masked_lm,
    "ForPreTraining": _label_tokens,
    "ForTokenClassification": _label_tokens,
}
