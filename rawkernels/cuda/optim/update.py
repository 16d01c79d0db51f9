"""What the launchers of Adam and LAMB share."""

import math
from typing import Any

from ..._records import Update
from ..._rounding import ceil_div
from ..block import Block
from ..common.quantize import quantize_weights_again
from ..kernel import Entry
from .tensor_table import TensorTable
from .weight_codes import BLOCKS_AGAIN


def begin_update(block: Block, entry: Entry, table: TensorTable, update: Update) -> tuple[Any, ...]:
    """Advances the counters with `entry`'s source. Returns the fields of the structs `Table` and `Update`."""
    betas = update.beta1, update.beta2
    fields = (
        *table.fields,
        update.lr,
        *betas,
        *(1 - beta for beta in betas),
        *(math.log(beta) if beta and update.bias_correction else -math.inf for beta in betas),
        update.eps,
        update.weight_decay,
        update.step,
        update.grad_factor,
        0 if update.skip is None else update.skip.itemsize,
        update.lr_scale,
        update.grad_scale,
        update.skip,
    )
    if table.has_counters:
        block.launch(entry._replace(name="count_step"), ceil_div(table.count, entry.threads), *fields)
    return fields


def change_weights(block: Block, entry: Entry, table: TensorTable, *arguments: Any, moved: int) -> None:
    """Launches the kernel that stores the weights, and sees to it that their copies' scales suit them."""
    if (copies := table.copies) is None:
        block.launch(entry, table.chunks, *arguments, None, moved=[moved])
        return
    block.launch(entry, table.chunks, *arguments, copies.address, moved=[moved + copies.size])
    quantize_weights_again(block, copies.dtype, (BLOCKS_AGAIN, table.count), copies.address)
