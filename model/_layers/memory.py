"""Which buffers one layer needs, which of them it keeps for backward, and when the others are live."""

from typing import NamedTuple

from rawkernels._backend import Backend, require_features
from rawkernels._dtypes import DType, wide
from rawkernels._records import Extent

from .._core.limits import check_batch
from .._core.planner import BYTE, Buffer, Plan
from . import fp8
from .block import Block

# The moments of a layer. Backward is a single one: weight gradients may run at any time within it.
ATTENTION, FEED_FORWARD, BACKWARD = range(3)


class Sizes(NamedTuple):
    """What a plan needs to know of a batch."""

    tokens: int
    sequences: int
    max_length: int
    dtype: DType

    def extent(self, block: Block) -> Extent:
        widths = max(block.hidden, block.qkv_columns[0]), block.attention.heads, block.feed_forward.columns
        batch = self.tokens, self.sequences, self.max_length
        return Extent(*batch, *widths, self.dtype, block.head_size, block.features, block.fp8)


class LayerMemory(NamedTuple):
    saved: Plan  # from forward to backward, one for each layer; empty for inference
    scratch: Plan  # within a pass, so all layers can share one


def _scratch_size(backend: Backend, block: Block, extent: Extent) -> int:
    """The relative table's products have rows of their own."""
    if not block.attention.relative_rows:
        return backend.scratch_size(extent)
    rows = max(2 * extent.max_length, block.attention.relative_rows)
    return max(map(backend.scratch_size, (extent, Extent(rows, 1, 1, extent.hidden, 1, 1, extent.dtype))))


def plan_layer(backend: Backend, block: Block, sizes: Sizes, for_backward: bool) -> LayerMemory:
    """The buffers that layer.py names. Its docstring says what each one holds."""
    require_features(backend, block.features)
    if block.fp8:
        fp8.check_fp8(backend, block, sizes.dtype)
    check_batch("batch", block.attention.heads, sizes.tokens, sizes.sequences, sizes.max_length)
    extent, attention, feed_forward = sizes.extent(block), block.attention, block.feed_forward
    tokens, dtype, (queries, keys, values) = extent.tokens, extent.dtype, block.qkv_columns
    narrow, triple, inner = (tokens, block.hidden), (tokens, queries + keys + values), (tokens, extent.inner)
    saved: list[Buffer] = []
    scratch = [Buffer("operations", (_scratch_size(backend, block, extent),), BYTE, ATTENTION, BACKWARD)]

    def add(buffer: Buffer, keep: bool, rebuild: bool = False) -> None:
        if for_backward and keep:
            saved.append(buffer._replace(first=0, last=0))
            return
        scratch.append(buffer)
        if for_backward and rebuild:
            scratch.append(buffer._replace(name=f"{buffer.name}_again", first=BACKWARD, last=BACKWARD))

    if block.fp8:
        kept, passing = _fp8_buffers(block, tokens, for_backward)
        saved += kept
        scratch += passing
        if not block.pre_norm:  # it is a residual too
            add(Buffer("ff_in", narrow, dtype, ATTENTION, FEED_FORWARD), keep=False)
    else:
        keep_normed, activated = not block.recompute.norms, (tokens, feed_forward.inner)
        if block.norms_input:
            keep_first = keep_normed and not block.recompute.first_norm
            add(Buffer("attn_in", narrow, dtype, ATTENTION, ATTENTION), keep_first, rebuild=True)
        add(Buffer("ff_in", narrow, dtype, ATTENTION, FEED_FORWARD), keep_normed, rebuild=True)
        add(Buffer("activated", activated, dtype, FEED_FORWARD, FEED_FORWARD), keep=False, rebuild=True)
    add(Buffer("qkv", triple, dtype, ATTENTION, ATTENTION), keep=True)
    add(Buffer("context", (tokens, queries), dtype, ATTENTION, ATTENTION), keep=True)
    add(Buffer("lse", (extent.heads, tokens), wide(dtype), ATTENTION, ATTENTION), keep=True)
    if block.pre_norm:
        add(Buffer("attn_sum", narrow, dtype, ATTENTION, FEED_FORWARD), keep=True)
    else:
        add(Buffer("attn_sum", narrow, dtype, ATTENTION, ATTENTION), keep=True)
        add(Buffer("ff_sum", narrow, dtype, FEED_FORWARD, FEED_FORWARD), keep=True)
    if attention.relative_rows:
        table, distances = (attention.relative_rows, block.hidden), 2 * sizes.max_length
        add(Buffer("dropped_table", table, dtype, ATTENTION, ATTENTION), keep=False)
        for name, columns in ("distance_in", block.hidden), ("distance_qk", queries + keys):
            add(Buffer(name, (distances, columns), dtype, ATTENTION, ATTENTION), keep=True)
            if for_backward:
                scratch.append(Buffer(f"d_{name}", (distances, columns), dtype, BACKWARD, BACKWARD))
        if for_backward:
            scratch.append(Buffer("d_table", table, wide(dtype), BACKWARD, BACKWARD))
    if not for_backward:
        return LayerMemory(Plan(saved), Plan(scratch))

    saved += [Buffer(name, (tokens, 2), wide(dtype)) for name in ("middle_stats", "outer_stats")]
    if attention.head_norm:
        saved.append(Buffer("unnormed", (tokens, queries + keys), dtype))
    of_inner = BYTE if block.keeps_slopes else dtype
    if block.recompute.inner:
        scratch.append(Buffer("inner_again", inner, of_inner, BACKWARD, BACKWARD))
    else:
        saved.append(Buffer("inner", inner, of_inner))
    if attention.dropout and (bits := backend.attention_bits_size(extent)):
        if block.recompute.dropout_bits:
            scratch.append(Buffer("bits_again", (bits,), BYTE, BACKWARD, BACKWARD))
        else:
            saved.append(Buffer("bits", (bits,), BYTE))
    branches = ("d_ff_out", feed_forward), ("d_attn_out", attention)
    own = [name for name, each in branches if each.biased or each.output_dropout or not block.pre_norm]
    gradients = {} if block.fp8 else dict.fromkeys(own, narrow) | {"d_inner": inner}
    gradients |= {"d_sum": narrow, "d_branch": narrow}
    if not block.fp8 or attention.head_norm:
        gradients["d_qkv"] = triple
    if queries != block.hidden:
        gradients["d_context"] = tokens, queries
    scratch += [Buffer(name, shape, dtype, BACKWARD, BACKWARD) for name, shape in gradients.items()]
    return LayerMemory(Plan(saved), Plan(scratch))


def _fp8_buffers(block: Block, tokens: int, for_backward: bool) -> tuple[list[Buffer], list[Buffer]]:
    """The operands, saved and scratch. Forward's products read codes, and backward's their transposes."""
    rebuilt = {"attn_in", "ff_in"} if block.recompute.norms else set()
    if block.recompute.inner or not block.keeps_slopes:
        rebuilt.add("activated")
    saved: list[Buffer] = []
    scratch: list[Buffer] = []
    for name, shape in fp8.operand_shapes(block, tokens).items():
        if block.fp8_copies and name.endswith("_weight"):
            continue
        in_backward = [fp8.transposed] if for_backward else []
        multiplied_again = block.recompute.inner and name in ("ff_in", "inner_weight")
        if for_backward and (multiplied_again or name in fp8.GRADIENTS):
            in_backward.append(fp8.codes)
        if name in fp8.GRADIENTS:
            scratch += [form(name, shape, BACKWARD, BACKWARD) for form in in_backward]
        elif name in rebuilt:
            scratch.append(fp8.codes(name, shape, ATTENTION, FEED_FORWARD))
            scratch += [form(f"{name}_again", shape, BACKWARD, BACKWARD) for form in in_backward]
        else:
            saved += [form(name, shape, 0, 0) for form in in_backward]
            if fp8.codes not in in_backward:
                scratch.append(fp8.codes(name, shape, ATTENTION, FEED_FORWARD))
    return saved, scratch
