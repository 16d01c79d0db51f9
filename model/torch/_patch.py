"""`patch`: Transformers' encoders on the fused layers.

A patched module's class becomes a subclass of the same name with another `forward`. Its submodules and
parameters stay as they are, and so does everything that saves, loads or wraps them.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from rawkernels._checks import as_flag

from ._masked_lm import is_plain_head, logits_and_loss
from ._packing import IGNORED_LABEL
from ._padding_readers import read_at_padding
from ._refusals import refuse
from ._transformers_encoder import batch_of, check_encoder, encode, run_on
from ._transformers_families import FAMILIES, family_of, role_of

Model = TypeVar("Model", bound=nn.Module)
Forward = Callable[[Any, dict[str, Any]], Any]


def patch(model: Model, *, skip_padding: bool = True, fp8: bool = False) -> Model:
    """Run every encoder of a known family in `model` on the fused layers. Changes `model`, and returns it.

    Hidden states at skipped padding are zeros. Pass `skip_padding=False` if a head of your own reads
    them. With `fp8`, the layers' products take 8-bit operands in training mode.
    What the fused layers cannot honour raises ValueError, here or in the call that asks for it.
    """
    _check_module(model)
    skip_padding, fp8 = as_flag("skip_padding", skip_padding), as_flag("fp8", fp8)
    encoders = [module for module in model.modules() if role_of(module) == "Model"]
    if not encoders:
        known = ", ".join(f"{family.name}Model" for family in FAMILIES.values())
        refuse("model", f"a {type(model).__name__}", f"one that holds one of Transformers' {known}")
    for module in model.modules():
        if (
            role_of(module) == "ForCausalLM"
            and family_of(module).causal
            and cast("Any", module).config.use_cache
        ):
            refuse("use_cache", "True in a language model's config", "False")
    for encoder in encoders:
        family = family_of(encoder)
        if (version := _transformers_version()) < family.oldest:
            wanted = "{}.{} or later for {}".format(*family.oldest, family.name)
            refuse("transformers", "version {}.{}".format(*version), wanted)
        check_encoder(encoder)
        if "forward" in vars(encoder):
            refuse("model", "one whose forward is already wrapped", "to be patched first")

    padding_is_read = read_at_padding(model)
    for encoder in encoders:
        vars(encoder)["skip_padding"] = skip_padding and encoder not in padding_is_read
        vars(encoder)["fp8"] = fp8
    for module in model.modules():
        role = role_of(module)
        if role and role in ("Model", *family_of(module).reading_heads) and not _is_patched(module):
            original: Any = type(module)
            module.__class__ = _patched_class(original, role)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch` on all of `model`, and return it. Its parameters keep their present values."""
    _check_module(model)
    for module in model.modules():
        if _is_patched(module):
            module.__class__ = cast("Any", module)._unpatched_class
            for name in "skip_padding", "fp8", "_fp8_scales":
                vars(module).pop(name, None)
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
    if getattr(output, "pooler_output", True) is None and (
        _transformers_version() < (5,) or family_of(model).name == "MPNet"
    ):
        return output[0], None, *output[1:]  # its heads count on the pooler's place
    return output.to_tuple()


def _reading(model: Any, arguments: dict[str, Any], labels: torch.Tensor | None) -> Any:
    """The head's own forward. Padding that has one of these `labels` is not skipped."""
    encoder, forward = model.base_model, functools.partial(model._unpatched_class.forward, model)
    return run_on(batch_of(encoder, arguments, labels), encoder, forward, arguments)


def _label_tokens(model: Any, arguments: dict[str, Any]) -> Any:
    return _reading(model, arguments, arguments.get("labels"))


def _last_token(model: Any, arguments: dict[str, Any]) -> Any:
    """Qwen3's classifier reads the last id that is not the padding token, whatever the mask says of it."""
    ids, pad = arguments.get("input_ids"), model.config.pad_token_id
    tokens = arguments.get("inputs_embeds") if ids is None else ids
    if tokens is None:
        return _reading(model, arguments, None)
    places = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[:2])
    last = (places if ids is None or pad is None else places * (ids != pad)).amax(1, keepdim=True)
    return _reading(model, arguments, places.where(places == last, IGNORED_LABEL))


def _masked_lm(model: Any, arguments: dict[str, Any]) -> Any:
    """All logits are returned, but the loss and its gradient use only the labelled rows."""
    from transformers.modeling_outputs import MaskedLMOutput

    encoder, head = model.base_model, family_of(model).masked_lm
    if head is None or not is_plain_head(model, head):
        return _label_tokens(model, arguments)  # the user's own head runs as it is
    labels = arguments.pop("labels", None)
    batch = batch_of(encoder, arguments, labels)
    encoded = run_on(batch, encoder, encoder, arguments)
    logits, loss = logits_and_loss(model, head, encoded.last_hidden_state, labels, batch.scored, arguments)
    outputs: dict[str, Any] = {"loss": loss, "logits": logits, "hidden_states": encoded.hidden_states}
    return MaskedLMOutput(**outputs)


_FORWARDS: dict[str, Forward] = {
    "Model": encode,
    "ForMaskedLM": _masked_lm,
    "ForPreTraining": _label_tokens,
    "ForSequenceClassification": _last_token,
    "ForTokenClassification": _label_tokens,
}
