"""An activation's gradient, with the gradient of the bias before it."""

from .._records import Activation, Array
from .block import Block, Scratch
from .column_sum import finish, partial_sums

#: An activation's position is its code in kernels.
ACTIVATIONS = (None, "gelu_tanh", "gelu_erf", "tanh", "relu", "silu")


def activation_backward(
    block: Block,
    dy: Array,
    preactivation: Array,
    activation: Activation,
    out: Array,
    dbias: Array | None,
    accumulate: bool,
    rebuilt: Array | None = None,
    scratch: Scratch | None = None,
) -> None:
    """`scratch` is given by a caller that has already taken some."""
    rows, code = block.rows(*out.shape), ACTIVATIONS.index(activation)
    sums = partial_sums(scratch or block.scratch(), rows, dbias)
    block.launch(
        "activation_backward.activation_backward",
        rows.teams,
        rows.packed,
        dy,
        preactivation,
        code,
        out,
        rebuilt,
        sums,
    )
    finish(block, sums, dbias, accumulate)
