"""`patch`: Transformers' encoders of the BERT kind on the fused layers.

A patched module's class becomes a subclass of the same name with another `forward`. Its submodules and
parameters stay as they are, and so does everything that saves, loads or wraps them.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from rawkernels._checks import as_flag, check_shape

from ._masked_lm import is_plain_head, logits_and_loss
from ._operator import compute_dtype, flatten_weights, run_layers
from ._packing import Batch, read_batch
from ._padding_readers import read_at_padding
from ._refusals import is_intercepted, refuse
from ._transformers_families import FAMILIES, family_of, is_transformers_own, role_of
from ._transformers_layers import LayerReading, read_layer

Model = TypeVar("Model", bound=nn.Module)
Forward = Callable[[Any, dict[str, Any]], Any]

_OLDEST_TRANSFORMERS = 4, 57
_UNSUPPORTED = "encoder_hidden_states", "past_key_values", "cache", "head_mask", "cu_seq_lens_q"

#: While a head runs: its encoder, and its reading of the batch, which knows the labels.
_HEADS_BATCH: ContextVar[tuple[Any, Batch | None]] = ContextVar("heads_batch", default=(None, None))


def patch(model: Model, *, skip_padding: bool = True) -> Model:
    """Run every encoder of a known family in `model` on the fused layers. Changes `model`, and returns it.

    Hidden states at skipped padding are zeros. Pass `skip_padding=False` if a head of your own reads
    them. What the fused layers cannot honour raises ValueError, here or in the call that asks for it.
    """
    _check_module(model)
    skip_padding = as_flag("skip_padding", skip_padding)
    encoders = [module for module in model.modules() if role_of(module) == "Model"]
    if not encoders:
        known = ", ".join(f"{family.name}Model" for family in FAMILIES.values())
        refuse("model", f"a {type(model).__name__}", f"one that holds one of Transformers' {known}")
    if _transformers_version() < _OLDEST_TRANSFORMERS:
        refuse("transformers", "version {}.{}".format(*_transformers_version()), "4.57 or later")
    for encoder in encoders:
        with torch.no_grad():
            _read_layers(encoder, {})
        if "forward" in vars(encoder):
            refuse("model", "one whose forward is already wrapped", "to be patched first")

    padding_is_read = read_at_padding(model)
    for encoder in encoders:
        vars(encoder)["skip_padding"] = skip_padding and encoder not in padding_is_read
    for module in model.modules():
        role = role_of(module)
        if role and role in ("Model", *family_of(module).token_heads) and not _is_patched(module):
            original: Any = type(module)
            module.__class__ = _patched_class(original, role)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch` on all of `model`, and return it. Its parameters keep their present values."""
    _check_module(model)
    for module in model.modules():
        if _is_patched(module):
            module.__class__ = cast("Any", module)._unpatched_class
            vars(module).pop("skip_padding", None)
    return model


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: got a {type(model).__name__}, expected a torch.nn.Module")


def _is_patched(module: nn.Module) -> bool:
    return hasattr(type(module), "_unpatched_class")


def _transformers_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))


def _restore(original: type, role: str) -> Any:
    return object.__new__(_patched_class(original, role))


@functools.cache
def _patched_class(original: Any, role: str) -> Any:
    parameters = list(inspect.signature(original.forward).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    @functools.wraps(original.forward)  # Trainer picks a data set's columns by the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_patched(self):  # any more: Accelerate's wrapper holds on to this method
            return original.forward(self, *args, **kwargs)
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
    if model.config.return_dict if return_dict is None else return_dict:
        return output
    if getattr(output, "pooler_output", True) is None and _transformers_version() < (5,):
        return output[0], None, *output[1:]  # its heads count on the pooler's place
    return output.to_tuple()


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
    family = family_of(encoder)
    stack = getattr(encoder, family.stack)
    if not is_transformers_own(type(stack)) or is_intercepted(stack):
        refuse(family.stack, "a replaced module or one with hooks", "Transformers' own")
    return [
        read_layer(f"{family.stack}.layer.{i}", layer, family.layer) for i, layer in enumerate(stack.layer)
    ]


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
    from transformers import modeling_outputs

    family, readings = family_of(encoder), _read_layers(encoder, arguments)
    owner, batch = _HEADS_BATCH.get()
    if batch is None or owner is not encoder:
        batch = _batch(encoder, arguments)
    embedded = family.embed(encoder, arguments)
    packing, dtype = batch.packing, compute_dtype(embedded)
    x = (packing.pack(embedded) if packing else embedded).to(dtype)
    offsets, max_length = (packing.offsets, packing.max_length) if packing else (None, 0)

    def run(x: Tensor, group: list[LayerReading]) -> Tensor:
        weights = flatten_weights([blocks for layer in group for blocks in layer.parameters], dtype)
        block, dropout, frozen, _ = group[0]
        return run_layers(x, weights, block, dropout, batch.mask, offsets, max_length, frozen)

    def padded(x: Tensor) -> Tensor:
        return (packing.unpack(x, embedded.shape) if packing else x).to(embedded.dtype)

    # Like layers run as one operator, which saves the host's time. They run one by one where each
    # output is wanted, where each is checkpointed, or where ranks send gradients as they appear.
    wanted = _option(encoder, arguments, "output_hidden_states")
    keep_states = wanted is not None and wanted is not False
    layers = list(getattr(encoder, family.stack).layer)
    checkpointed = [layer.training and getattr(layer, "gradient_checkpointing", False) for layer in layers]
    singly = (
        keep_states
        or any(checkpointed)
        or (torch.distributed.is_available() and torch.distributed.is_initialized())
    )

    def kind(depth: int) -> object:
        block, dropout, frozen, _ = readings[depth]
        return depth if singly else (block, dropout, frozen)

    states = [embedded]
    for _, run_of in itertools.groupby(range(len(readings)), kind):
        depths = list(run_of)
        work = functools.partial(run, group=[readings[depth] for depth in depths])
        x = layers[depths[0]]._gradient_checkpointing_func(work, x) if checkpointed[depths[0]] else work(x)
        if keep_states or depths[-1] == len(readings) - 1:
            states.append(padded(x))

    outputs = {"last_hidden_state": states[-1]}
    if getattr(encoder, "pooler", None) is not None:
        outputs["pooler_output"] = encoder.pooler(states[-1])
    if keep_states:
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


def _run_on(batch: Batch, encoder: Any, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call `forward`, in which `encoder` will see the batch in this way."""
    token = _HEADS_BATCH.set((encoder, batch))
    try:
        return forward(**arguments, return_dict=True)
    finally:
        _HEADS_BATCH.reset(token)


def _label_tokens(model: Any, arguments: dict[str, Any]) -> Any:
    """A head with a label for each token: padding that has a label cannot be skipped."""
    encoder, forward = model.base_model, functools.partial(model._unpatched_class.forward, model)
    return _run_on(_batch(encoder, arguments, arguments.get("labels")), encoder, forward, arguments)


def _masked_lm(model: Any, arguments: dict[str, Any]) -> Any:
    """All logits are returned, but the loss and its gradient use only the labelled rows."""
    from transformers.modeling_outputs import MaskedLMOutput

    encoder, head = model.base_model, family_of(model).masked_lm
    if not is_plain_head(model, head):
        return _label_tokens(model, arguments)  # the user's own head runs as it is
    labels = arguments.pop("labels", None)
    batch = _batch(encoder, arguments, labels)
    encoded = _run_on(batch, encoder, encoder, arguments)
    logits, loss = logits_and_loss(model, head, encoded.last_hidden_state, labels, batch.scored)
    outputs: dict[str, Any] = {"loss": loss, "logits": logits, "hidden_states": encoded.hidden_states}
    return MaskedLMOutput(**outputs)


_FORWARDS: dict[str, Forward] = {
    "Model": _encode,
    "ForMaskedLM": _masked_lm,
    "ForPreTraining": _label_tokens,
    "ForTokenClassification": _label_tokens,
}
