"""Finding the parts of a model that read hidden states at padding, which must then be computed."""

from collections.abc import Iterator

from torch import nn

from ._transformers_families import role_of

#: A softmax over all positions, and losses whose labels are shifted by one.
_READING_HEADS = "ForQuestionAnswering", "ForCausalLM", "LMHeadModel"

#: Sentence Transformers' modules that drop padding, and those that keep each token to itself.
_POOLINGS = {"Pooling", "SpladePooling"}
_TOKENWISE = {"Dense", "Dropout", "LayerNorm", "Normalize", "WeightedLayerPooling", "WordWeights"}


def _sentence_name(kind: type) -> str:
    return kind.__name__ if kind.__module__.startswith("sentence_transformers.") else ""


def _pooled(chain: nn.Sequential) -> Iterator[nn.Module]:
    """The members of a Sentence Transformer whose tokens go only into a pooling module."""
    pooled = False
    for module in reversed(list(chain)):
        if pooled:
            yield module
        name = _sentence_name(type(module))
        pooled = name in _POOLINGS or (pooled and name in _TOKENWISE)


def _is_unpooled_input(module: nn.Module, pooled: set[nn.Module]) -> bool:
    """As in ColBERT, which scores the masked tokens that fill up a query."""
    return (
        "Transformer" in map(_sentence_name, type(module).__mro__)
        and module not in pooled
        and "ForSequenceClassification" not in map(role_of, module.modules())  # as in a cross-encoder
    )


def _is_reading_head(module: nn.Module) -> bool:
    summary = getattr(getattr(module, "sequence_summary", None), "summary_type", "first")  # ELECTRA's
    return role_of(module) in _READING_HEADS or summary != "first"


def read_at_padding(model: nn.Module) -> set[nn.Module]:
    """All modules inside those that may read padding."""
    chains = [module for module in model.modules() if isinstance(module, nn.Sequential)]
    pooled = {inner for chain in chains for member in _pooled(chain) for inner in member.modules()}
    readers = [m for m in model.modules() if _is_reading_head(m) or _is_unpooled_input(m, pooled)]
    return {inner for reader in readers for inner in reader.modules()}
