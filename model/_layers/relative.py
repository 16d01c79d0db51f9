"""The relative table's way into attention, as DeBERTa has it, and back.

distance_in = D(table)[row of each distance]
distance_qk = the layer's own query and key projections of that
"""

from rawkernels._operations import Operations
from rawkernels._records import Dropout

from .context import RELATIVE_TABLE, Layer, Tokens
from .weights import BlockWeights, Linear


def _parts(layer: Layer, w: BlockWeights, tokens: Tokens) -> tuple[Linear, Dropout | None]:
    dropout = layer.dropout(tokens, layer.block.attention.relative_dropout, RELATIVE_TABLE)
    return w.qkv.first(sum(layer.block.qkv_columns[:2])), dropout


def project(ops: Operations, layer: Layer, w: BlockWeights, tokens: Tokens) -> None:
    assert tokens.relative is not None
    b, table = layer.buffers, tokens.relative.values
    projection, dropout = _parts(layer, w, tokens)
    if dropout:
        ops.add_norm(table, dropout=dropout, total=b["dropped_table"])
        table = b["dropped_table"]
    ops.take_rows(table, tokens.relative.row_of_distance, b["distance_in"])
    projection.forward(ops, b["distance_in"], b["distance_qk"])


def backward(layer: Layer, w: BlockWeights, tokens: Tokens) -> None:
    """It adds to the gradients that the tokens gave, so their block must have ended."""
    assert tokens.relative is not None
    b, (_, rows, order, dtable) = layer.buffers, tokens.relative
    projection, dropout = _parts(layer, w, tokens)
    with layer.backend.operations(b["operations"]) as ops:
        projection.grad_bias(ops, b["d_distance_qk"], True)
        projection.grad_weight(ops, b["d_distance_qk"], b["distance_in"], True)
        if dtable is None:
            return
        projection.grad_input(ops, b["d_distance_qk"], b["d_distance_in"])
        ops.zero(b["d_table"])
        ops.embed_grad_tables(b["d_distance_in"], rows.reshape(1, -1), order.reshape(1, -1), [b["d_table"]])
    with layer.backend.operations(b["operations"]) as ops:
        ops.add_norm(b["d_table"], dropout=dropout, residual=dtable, total=b["d_table"])
        ops.copy(b["d_table"], dtable)
