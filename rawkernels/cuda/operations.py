"""The launchers, gathered as the methods of a block."""

from .._records import Extent
from . import (
    activation,
    adam,
    add_norm,
    add_norm_backward,
    attention,
    check_gradients,
    copy,
    cross_entropy,
    embed,
    embed_grad_table,
    lamb,
    linear,
    linear_hopper,
    prepare_mask,
    take_rows,
)
from .block import SCRATCH_ALIGNMENT, Block
from .cublas import WORKSPACE_SIZE
from .device import HOPPER, Properties


class CudaOperations(Block):
    zero = copy.zero
    copy = copy.copy
    take_rows = take_rows.take_rows
    linear_activation = linear.linear_activation
    linear_grad_input = linear.linear_grad_input
    linear_grad_weight = linear.linear_grad_weight
    linear_grad_activation = linear.linear_grad_activation
    linear = linear.linear
    activation_backward = activation.activation_backward
    column_sum = activation.column_sum
    prepare_mask = prepare_mask.prepare_mask
    attention_bits = attention.attention_bits
    attention_backward = attention.attention_backward
    attention = attention.attention
    add_norm = add_norm.add_norm
    add_norm_backward = add_norm_backward.add_norm_backward
    embed = embed.embed
    embed_grad_table = embed_grad_table.embed_grad_table
    cross_entropy = cross_entropy.cross_entropy
    check_gradients = check_gradients.check_gradients
    adam = adam.adam
    lamb = lamb.lamb


def scratch_size(properties: Properties, extent: Extent) -> int:
    layer = attention.scratch_size(extent) + (properties.family == HOPPER) * linear_hopper.scratch_size(
        extent
    )
    sums = add_norm_backward.scratch_size(properties, extent) + activation.scratch_size(extent)
    losses, gaps = 4 * extent.tokens, 32 * SCRATCH_ALIGNMENT
    return 2 * WORKSPACE_SIZE + max(layer, embed_grad_table.scratch_size(extent)) + sums + losses + gaps
