"""The launchers, gathered as the methods of a block."""

from .._records import Extent
from .attention import attention
from .attention.prepare_mask import prepare_mask
from .block import SCRATCH_ALIGNMENT, SHARED_WORKSPACE_SIZE, Block
from .common.copy import copy, zero
from .common.fp8 import MOST_MAXIMA
from .common.quantize import quantize
from .device import HOPPER, Properties
from .linear import activation, gate, linear, linear_hopper, linear_mma
from .optim.adam import adam
from .optim.check_gradients import check_gradients
from .optim.lamb import lamb
from .rows import add_norm_backward, cosent, embed_grad_tables, heads, l2_normalize, pool
from .rows.add_norm import add_norm
from .rows.cell_loss import cell_loss
from .rows.cross_entropy import cross_entropy
from .rows.embed import embed
from .rows.norm_fp8 import WIDEST_BAND
from .rows.take_rows import take_rows


class CudaOperations(Block):
    """A launcher that is named like its module comes after that module's others, since it hides it."""

    copy = copy
    zero = zero
    take_rows = take_rows
    quantize = quantize
    linear_activation = linear.linear_activation
    linear_gated = linear.linear_gated
    linear_rotary = linear.linear_rotary
    linear_add_norm = linear.linear_add_norm
    linear_grad_input = linear.linear_grad_input
    linear_grad_weight = linear.linear_grad_weight
    linear_grad_activation = linear.linear_grad_activation
    linear_grad_gated = linear.linear_grad_gated
    linear = linear.linear
    activation_backward = activation.activation_backward
    column_sum = activation.column_sum
    prepare_mask = prepare_mask
    attention_bits = attention.attention_bits
    attention_backward = attention.attention_backward
    attention = attention.attention
    head_norm_backward = heads.head_norm_backward
    add_norm = add_norm
    add_norm_backward = add_norm_backward.add_norm_backward
    embed = embed
    embed_grad_tables = embed_grad_tables.embed_grad_tables
    pool_backward = pool.pool_backward
    pool = pool.pool
    l2_normalize_backward = l2_normalize.l2_normalize_backward
    l2_normalize = l2_normalize.l2_normalize
    cell_loss = cell_loss
    cosent = cosent.cosent
    cross_entropy = cross_entropy
    check_gradients = check_gradients
    adam = adam
    lamb = lamb


def _fp8_scratch_size(properties: Properties, extent: Extent) -> int:
    """For the maxima of a layer's operands, and the values of those that no kernel writes as codes."""
    columns = 0 if extent.hidden <= WIDEST_BAND else extent.hidden
    if attention.may_need_values(properties, extent):
        columns = 3 * extent.hidden
    if "gated" in extent.features:
        columns = max(columns, extent.inner * 3 // 2)
    elif properties.family != HOPPER:
        columns = max(columns, extent.inner)
    return 12 * (4 * MOST_MAXIMA + 2 * SCRATCH_ALIGNMENT) + extent.tokens * columns * extent.dtype.itemsize


def scratch_size(properties: Properties, extent: Extent) -> int:
    layer = attention.scratch_size(properties, extent)
    if extent.fp8:
        layer += _fp8_scratch_size(properties, extent)
    wgmma = properties.family == HOPPER and extent.dtype.itemsize == 2
    layer += (linear_hopper if wgmma else linear_mma).scratch_size(extent)
    layer += gate.scratch_size(extent) + heads.scratch_size(properties, extent)
    sums = add_norm_backward.scratch_size(properties, extent) + activation.scratch_size(extent)
    if extent.features:  # gates and attention may leave their biases to `column_sum`
        sums += activation.scratch_size(extent)
    losses, gaps = cosent.scratch_size(extent), 32 * SCRATCH_ALIGNMENT  # no other loss needs as much
    return SHARED_WORKSPACE_SIZE + max(layer, embed_grad_tables.scratch_size(extent)) + sums + losses + gaps
