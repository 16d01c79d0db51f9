"""A masked language model's head, with a loss that looks only at the labelled rows."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ._operator import compute_dtype
from ._refusals import is_intercepted
from ._transformers_families import Arguments, MaskedLMHead, is_transformers_own

_LOSS_OPTIONS = "num_items_in_batch", "ignore_index"


def _loss_function(model: Any) -> Any:
    return getattr(model, "mlm_loss_fct", functional.cross_entropy)  # DistilBERT keeps its own


def is_plain_head(model: Any, head: MaskedLMHead) -> bool:
    """Whether nothing is lost when `logits_and_loss` goes round its modules."""
    if not head.applies(model):
        return False
    for path in head.holders:
        holder = model.get_submodule(path)
        if not is_transformers_own(type(holder)) or is_intercepted(holder):
            return False
    if head.has_loss_function and getattr(model.loss_function, "__name__", "") != "ForMaskedLMLoss":
        return False
    decoder, loss = model.get_submodule(head.decoder), _loss_function(model)
    is_cross_entropy = loss is functional.cross_entropy or (
        type(loss) is nn.CrossEntropyLoss and loss.reduction != "none"
    )
    return type(decoder) is nn.Linear and not is_intercepted(decoder) and is_cross_entropy


def logits_and_loss(
    model: Any,
    head: MaskedLMHead,
    hidden: Tensor,
    labels: Tensor | None,
    scored: Tensor | None,
    arguments: Arguments,
) -> tuple[Tensor, Tensor | None]:
    """`scored` are the labelled rows, if they are known."""
    hidden, decoder = head.transform(model, hidden), model.get_submodule(head.decoder)

    # Products are several times slower on a vocabulary that leaves their rows unaligned.
    dtype, size = compute_dtype(hidden), decoder.weight.shape[0]
    weight = functional.pad(decoder.weight.to(dtype), (0, 0, 0, -size % 64))
    bias = None if decoder.bias is None else functional.pad(decoder.bias.to(dtype), (0, -size % 64))
    logits = functional.linear(hidden, weight, bias)[..., :size]
    if labels is None:
        return logits, None
    scores, targets = logits.flatten(0, 1), labels.to(logits.device).flatten()
    if scored is not None:
        rows = hidden.flatten(0, 1).index_select(0, scored)
        scores, targets = functional.linear(rows, weight, bias)[:, :size], targets[scored]
    if head.has_loss_function:  # with which Trainer averages over the tokens of several batches
        options = {name: arguments[name] for name in _LOSS_OPTIONS if name in arguments}
        return logits, model.loss_function(scores, targets, vocab_size=size, **options)
    return logits, _loss_function(model)(scores, targets)
