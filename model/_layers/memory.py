"""Which buffers one layer needs, which of them it keeps for backward, and when the others are live."""

from typing import NamedTuple

from rawkernels._backend import Backend
from rawkernels._dtypes import DType, wide
from rawkernels._records import Extent

from .._core.limits import check_batch
from .._core.planner import BYTE, Buffer, Plan
from .block import Block

# The moments of a layer. Backward is a single one: weight gradients may run at any time within it.
ATTENTION, FEED_FORWARD, BACKWARD = range(3)


class Sizes(NamedTuple):
    """What a plan needs to know of a batch."""

    tokens: int
    sequences: int
    max_length: int
    dtype: DType

    def extent(self, hidden: int, heads: int, inner: int) -> Extent:
        return Extent(self.tokens, self.sequences, self.max_length, hidden, heads, inner, self.dtype)


class LayerMemory(NamedTuple):
    saved: Plan  # from forward to backward, one for each layer; empty for inference
    scratch: Plan  # within a pass, so all layers can share one


def plan_layer(backend: Backend, block: Block, sizes: Sizes, for_backward: bool) -> LayerMemory:
    """The buffers that layer.py names. Its docstring says what each one holds."""
    check_batch("batch", block.attention.heads, sizes.tokens, sizes.sequences, sizes.max_length)
    extent = sizes.extent(block.hidden, block.attention.heads, block.feed_forward.inner)
    tokens, dtype = extent.tokens, extent.dtype
    narrow, triple, inner = (tokens, extent.hidden), (tokens, 3 * extent.hidden), (tokens, extent.inner)
    saved: list[Buffer] = []
    scratch = [Buffer("operations", (backend.scratch_size(extent),), BYTE, ATTENTION, BACKWARD)]

    def add(buffer: Buffer, keep: bool, rebuild: bool = False) -> None:
        if for_backward and keep:
            saved.append(buffer._replace(first=0, last=0))
            return
        scratch.append(buffer)
        if for_backward and rebuild:
            scratch.append(buffer._replace(name=f"{buffer.name}_again", first=BACKWARD, last=BACKWARD))

    keep_normed = not block.recompute.norms
    if block.pre_norm:
        add(Buffer("attn_in", narrow, dtype, ATTENTION, ATTENTION), keep_normed, rebuild=True)
    add(Buffer("qkv", triple, dtype, ATTENTION, ATTENTION), keep=True)
    add(Buffer("context", narrow, dtype, ATTENTION, ATTENTION), keep=True)
    add(Buffer("lse", (extent.heads, tokens), wide(dtype), ATTENTION, ATTENTION), keep=True)
    add(Buffer("ff_in", narrow, dtype, ATTENTION, FEED_FORWARD), keep_normed, rebuild=True)
    add(Buffer("activated", inner, dtype, FEED_FORWARD, FEED_FORWARD), keep=False, rebuild=True)
    if block.pre_norm:
        add(Buffer("attn_sum", narrow, dtype, ATTENTION, FEED_FORWARD), keep=True)
    else:
        add(Buffer("attn_sum", narrow, dtype, ATTENTION, ATTENTION), keep=True)
        add(Buffer("ff_sum", narrow, dtype, FEED_FORWARD, FEED_FORWARD), keep=True)
    if not for_backward:
        return LayerMemory(Plan(saved), Plan(scratch))

    saved += [Buffer(name, (tokens, 2), wide(dtype)) for name in ("middle_stats", "outer_stats")]
    if block.recompute.inner:
        scratch.append(Buffer("inner_again", inner, dtype, BACKWARD, BACKWARD))
    else:
        saved.append(Buffer("inner", inner, dtype))
    if block.attention.dropout and (bits := backend.attention_bits_size(extent)):
        if block.recompute.dropout_bits:
            scratch.append(Buffer("bits_again", (bits,), BYTE, BACKWARD, BACKWARD))
        else:
            saved.append(Buffer("bits", (bits,), BYTE))
    gradients = dict.fromkeys(("d_ff_out", "d_attn_out", "d_sum", "d_branch"), narrow)
    gradients |= {"d_inner": inner, "d_qkv": triple}
    scratch += [Buffer(name, shape, dtype, BACKWARD, BACKWARD) for name, shape in gradients.items()]
    return LayerMemory(Plan(saved), Plan(scratch))
