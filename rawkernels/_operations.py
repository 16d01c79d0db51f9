"""The fused operations that every back end implements. `rawkernels.numpy` is the reference.

Operations check nothing, allocate no device memory, and write every element of their outputs.
Unless a method says otherwise:

- arrays are contiguous and aligned to 16 bytes; any size is allowed, but there is at least one row;
- activations are [rows, columns], and they and the weights share one floating-point type;
- weights are [out, in]; indices are int32;
- arithmetic, `stats` and `lse` are float32 (float64 for float64 activations);
- a parameter gradient has that wide type or the activations' type, and `accumulate` adds to it;
- sums are taken in a fixed order, so that equal inputs give equal bits, except with `Attention.any_order`;
- outputs overlap neither each other nor the inputs.

What BERT does not need is a `Feature`, which a back end may lack.

A back end with `fp8_dtypes` also takes an `Fp8` in these places:

- for both factors of a product at once. Its sums and its result keep their types;
- for what such a product will read: `out` and `rebuilt` of one with an activation or a gate, `out` of a norm
  or of attention, `dqkv`, and `dx` of `add_norm_backward`. Attention's `out` has `values`, a norm's may, and
  no other does. `rebuilt` has only `transposed`, and comes with the scale that suited it in forward.
  Whatever writes one of these needs scratch;
- for the weights' copies in a `Backend.tensor_table`.

With such an `out`, an activation's `preactivation` is bytes: its slopes, in the back end's own order.
Nothing can be `rebuilt` from those.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from ._fp8 import Fp8
from ._records import (
    Activation,
    Array,
    Attention,
    CellLoss,
    Dropout,
    HeadNorm,
    LossScaling,
    Norm,
    PoolingMode,
    Spans,
    Update,
)


class Operations(Protocol):
    # Moving data

    def copy(self, x: Array, out: Array, factor: Array | None = None) -> None:
        """out = x · factor, for equal shapes with any strides and alignment, converting between any types.

        `factor` is one float32, aligned only to its size. With it, `x` has a floating-point type and `out`
        one that the back end computes in, and the product is rounded once.
        """

    def zero(self, out: Array) -> None:
        """out = 0, at any alignment."""

    def take_rows(self, x: Array, index: Array, out: Array) -> None:
        """out[i] = x[index[i]], or zeros where index[i] is negative."""

    def quantize(self, matrices: Sequence[Fp8]) -> None:
        """Write the codes and the scale of each, from its `values`. There are at most five, of one kind."""

    # Products

    def linear(self, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
        """out = x weightᵀ + bias"""

    def linear_activation(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: Activation,
        preactivation: Array | None,
        out: Array,
    ) -> None:
        """preactivation = x weightᵀ + bias;  out = activation(preactivation)"""

    def linear_gated(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: Activation,
        dropout: Dropout | None,
        preactivation: Array | None,
        out: Array,
    ) -> None:
        """preactivation = [gate, up] = x weightᵀ + bias;  out = dropout(activation(gate) · up)

        The halves lie one after the other, as models publish them: a tile loads a box of rows from each.
        """

    def linear_rotary(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        spec: Attention,
        qkv: Array,
        norm: HeadNorm | None = None,
        unnormed: Array | None = None,
    ) -> None:
        """[q, k, v] = x weightᵀ + bias;  qkv = [turn(norm(q)), turn(norm(k)), v], by `spec.rotary`

        `unnormed` gets [q, k] for `head_norm_backward`, and comes only with `norm`.
        """

    def linear_add_norm(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        dropout: Dropout | None,
        residual: Array,
        total: Array,
        norm: Norm | None = None,
        out: Array | None = None,
        stats: Array | None = None,
    ) -> None:
        """total = residual + dropout(x weightᵀ + bias);  out = norm(total), as in `add_norm`"""

    def linear_grad_input(self, dy: Array, weight: Array, out: Array, add: Array | None = None) -> None:
        """out = dy weight + add"""

    def linear_grad_weight(self, dy: Array, x: Array, dweight: Array, accumulate: bool) -> None:
        """dweight = dyᵀ x"""

    def linear_grad_activation(
        self,
        dy: Array,
        weight: Array,
        preactivation: Array,
        activation: Activation,
        out: Array,
        dbias: Array | None,
        accumulate: bool,
        rebuilt: Array | None = None,
    ) -> None:
        """`activation_backward` of dy weight."""

    def linear_grad_gated(
        self,
        dy: Array,
        weight: Array,
        preactivation: Array,
        activation: Activation,
        dropout: Dropout | None,
        out: Array,
        dbias: Array | None,
        accumulate: bool,
        rebuilt: Array | None = None,
    ) -> None:
        """out = [d · up · activation′(gate), d · activation(gate)], for d = dropout(dy weight)

        dbias = Σ rows of out, and `rebuilt` gets the `out` of `linear_gated`.
        """

    def activation_backward(
        self,
        dy: Array,
        preactivation: Array,
        activation: Activation,
        out: Array,
        dbias: Array | None,
        accumulate: bool,
        rebuilt: Array | None = None,
    ) -> None:
        """out = dy · activation′(preactivation);  dbias = Σ rows of out;  rebuilt = activation(preactivation)

        `out` may be `dy`.
        """

    def column_sum(self, dy: Array, dbias: Array, accumulate: bool) -> None:
        """dbias = Σ rows of dy"""

    # Attention

    def prepare_mask(self, mask: Array, causal: bool, out: Array) -> None:
        """Turn a user's 4-D mask, of any type and strides, into the one that attention adds.

        `out` is [B or 1, heads or 1, S or 1, S rounded up to MASK_PADDING], in the wide type. `mask`
        has the same first two sizes, then S or 1, then exactly S. Bools and integers become 0 where
        set and -inf elsewhere. Padding becomes -inf, and with `causal` (`out` then has S rows) so do
        later keys. Each row is then lowered by its maximum, if that is finite: softmax does not
        change, and a row of -10000 does not cost the scores their precision.
        """

    def attention(self, qkv: Array, spec: Attention, out: Array, lse: Array, bits: Array | None) -> None:
        """out = dropout(softmax(q kᵀ / √d + mask)) v for each sequence and head.

        `qkv` is [tokens, (heads + 2 · kv_heads) · d], q then k then v, and `out` [tokens, heads · d].
        With `spec.distance_qk` a score is (qᵢ · kⱼ + qᵢ · K[r] + kⱼ · Q[r]) / √(3d).
        A query that sees no key gets zeros. `lse` [heads, tokens] and `bits` (`Backend.attention_bits_size`
        bytes; None keeps none) are for `attention_backward`, in whatever form the back end likes.
        """

    def attention_bits(self, spec: Attention, tokens: int, bits: Array) -> None:
        """Draw again the `bits` that `attention` would have kept. Unused where their size is 0."""

    def attention_backward(
        self,
        dout: Array,
        qkv: Array,
        out: Array,
        lse: Array,
        bits: Array | None,
        spec: Attention,
        dqkv: Array,
        dbias: Array | None,
        accumulate: bool,
        d_distance: Array | None = None,
    ) -> None:
        """dqkv from dout and the arrays of `attention`;  dbias = Σ rows of dqkv

        With `spec.rotary`, dq and dk are turned back first. The keys' part of `dbias` is zero in exact
        arithmetic, unless there is a `rotary` or a `distance_qk`.

        `d_distance` comes with either array by distance, and has its shape. For `distance_bias` it is a
        parameter gradient of the wide type that is always added to, since layers share it. For
        `distance_qk` it has the activations' type and is overwritten, by the end of the block.

        Softmax's row sums are taken as dout · out, so they carry the rounding of `out`.
        With dropout, `bits` is None only where their size is 0.
        """

    def head_norm_backward(
        self,
        dqkv: Array,
        unnormed: Array,
        spec: Attention,
        norm: HeadNorm,
        dquery_gain: Array,
        dkey_gain: Array,
        accumulate: bool,
    ) -> None:
        """Take dq and dk, in place, back through the `norm` of `linear_rotary`."""

    # Residuals and LayerNorm

    def add_norm(
        self,
        x: Array,
        *,
        bias: Array | None = None,
        dropout: Dropout | None = None,
        residual: Array | None = None,
        total: Array | None = None,
        norm: Norm | None = None,
        out: Array | None = None,
        stats: Array | None = None,
    ) -> None:
        """total = residual + dropout(x + bias);  out = norm(total)

        Any part may be absent; `norm` and `out` come together. The norm sees `total` rounded to its
        type, whether or not it is stored. `stats` [rows, 2] gets the mean (0 for an RMS norm) and
        1 / √(variance + eps). `total` may be `x`. If `out` is an `Fp8`, a sum needs its `total`.
        """

    def add_norm_backward(
        self,
        dout: Array,
        *,
        norm: Norm | None = None,
        total: Array | None = None,
        stats: Array | None = None,
        dskip: Array | None = None,
        dropout: Dropout | None = None,
        dropout_last: bool = False,
        dtotal: Array | None = None,
        dx: Array | None = None,
        dgain: Array | None = None,
        dshift: Array | None = None,
        dbias: Array | None = None,
        accumulate: bool = False,
        rebuilt: Array | None = None,
    ) -> None:
        """dtotal = norm′(dout) + dskip;  dx = dropout(dtotal);  dbias = Σ rows of dx

        `norm`, `total`, `stats`, `dgain` and any `dshift` come together; without them norm′(dout) is dout.
        `dskip` is the gradient that reaches `total` past the norm. Absent outputs are not stored.
        With `dropout_last` the dropout followed the norm, as in `embed`, and so acts on `dout` instead.
        `rebuilt` gets the norm's output again. Neither it nor `dx` beside it is FP8.
        """

    # Embeddings

    def embed(
        self,
        ids: Array,
        tables: tuple[Array, Array, Array],
        norm: Norm,
        dropout: Dropout | None,
        total: Array | None,
        out: Array,
        stats: Array | None,
    ) -> None:
        """total = Σₖ tables[k][ids[k]];  out = dropout(norm(total)), as in `add_norm`. `ids` is [3, rows]."""

    def embed_grad_tables(self, dtotal: Array, ids: Array, order: Array, dtables: Sequence[Array]) -> None:
        """dtables[k][ids[k, i]] += dtotal[i] wherever ids[k, i] is not negative.

        There are one to three tables, and `order` is the stable argsort of each row of `ids`. The tables
        have the wide type, and their other rows are left alone.
        """

    # One vector for each sequence. Arrays of such vectors are aligned only to their item size.

    def pool(
        self, x: Array, spans: Spans, modes: Sequence[PoolingMode], out: Array, argmax: Array | None = None
    ) -> None:
        """out[s] = each mode's vector of span s of the packed tokens `x`, side by side.

        `out` is [sequences, len(modes) · columns], in the wide type or that of `x`. "cls" is the span's
        first token, and "weightedmean" weighs a token by its place in the whole sequence, from 1.
        An empty span gives zeros. For "max", `argmax` (int32 [sequences, columns]) gets the row of `x`
        that first has each maximum, or -1 for an empty span. NaN is larger than any number.
        """

    def pool_backward(
        self, dout: Array, spans: Spans, modes: Sequence[PoolingMode], dx: Array, argmax: Array | None = None
    ) -> None:
        """dx from dout, with zeros for the skipped tokens. "max" needs the `argmax` of `pool`."""

    def l2_normalize(self, x: Array, out: Array, scale: float = 1.0) -> None:
        """out[i] = scale · v / max(‖v‖, LEAST_LENGTH), for v the first out.shape[1] values of x[i].

        `out` may be `x`.
        """

    def l2_normalize_backward(
        self, dout: Array, x: Array, dx: Array, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        """dx from dout and the `x` of `l2_normalize`. Columns past dout.shape[1] have a gradient of zero."""

    # Losses. `loss_weight` and `loss` are one value of the wide type and `loss_scale` one float32, each
    # aligned only to its size. `loss` is complete when the block ends. Scratch has room for one loss.

    def cross_entropy(
        self,
        logits: Array,
        labels: Array,
        classes: int,
        loss_weight: Array,
        loss: Array,
        dlogits: Array | None = None,
        loss_scale: Array | None = None,
        class_weights: Array | None = None,
    ) -> None:
        """loss = loss_weight · Σ -log softmax(logits[i, :classes])[labels[i]];  dlogits = loss_scale · ∂loss

        Rows with a negative label, columns from `classes` on, and logits of -inf beside the label count
        for nothing, and get zero gradients. `class_weights` ([classes], wide) multiplies each row's
        term by its label's. `dlogits` may be `logits`.
        """

    def cell_loss(
        self,
        logits: Array,
        targets: Array,
        kind: CellLoss,
        loss_weight: Array,
        loss: Array,
        dlogits: Array | None = None,
        loss_scale: Array | None = None,
        positive_weights: Array | None = None,
    ) -> None:
        """loss = loss_weight · Σ over cells of `kind`'s term;  dlogits = loss_scale · ∂loss

            squared_error           (x - y)²
            binary_cross_entropy    -p y log σ(x) - (1 - y) log σ(-x)

        for logit x, target y, and p the column's value in `positive_weights` ([classes], wide) or 1.
        `targets` is [rows, classes] in the wide type. Cells whose target is NaN and columns from `classes`
        on count for nothing, and get zero gradients. `dlogits` may be `logits`.
        """

    def cosent(
        self,
        first: Array,
        second: Array,
        targets: Array,
        loss_weight: Array,
        loss: Array,
        dfirst: Array | None = None,
        dsecond: Array | None = None,
        loss_scale: Array | None = None,
    ) -> None:
        """loss = loss_weight · log(1 + Σ exp(sᵢ - sⱼ) over targets[i] < targets[j])

        sᵢ is the dot product of first[i] and second[i].
        `dfirst` and `dsecond` come together, and get loss_scale · ∂loss. All arrays have the wide type and
        are aligned only to its size. Rows whose target is NaN count for nothing, and get zero gradients.
        The sum is taken as written, so it can overflow unless every sᵢ is within ±32.
        """

    # Updates. A `table` comes from `Backend.tensor_table`; it may have no rows, or empty tensors.

    def check_gradients(self, table: Any, state: Array, max_norm: float, scaling: LossScaling | None) -> None:
        """Measure the table's gradients and decide this step, in the float32 array `state`.

            GRAD_NORM = ‖gradients‖ / LOSS_SCALE
            SKIP = 0 if that is finite, else 1;  SKIPPED_STEPS += SKIP
            GRAD_SCALE = LOSS_SCALE · max(1, (GRAD_NORM + 1e-6) / max_norm), unclipped if max_norm is 0

        Then, with `scaling`: a skipped step zeroes CLEAN_STEPS, counts one more of OVERFLOWS, and if
        they have reached `hysteresis` halves LOSS_SCALE, not below `minimum`. A clean one counts one
        more of CLEAN_STEPS, and at `window` doubles LOSS_SCALE and zeroes both counts.
        """

    def adam(self, table: Any, update: Update, decoupled: bool) -> None:
        """Advance the rows' counters, then apply Adam (AdamW if `decoupled`). Gradients are not written."""

    def lamb(
        self,
        table: Any,
        update: Update,
        eps_inside_sqrt: bool,
        limits: tuple[float, float],
        coefficients: Array,
    ) -> None:
        """Like `adam`, for LAMB. `coefficients` (float32[rows]) gets each trust ratio, within `limits`."""
