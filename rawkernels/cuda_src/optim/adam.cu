// Adam and AdamW on any number of tensors. Unscaling, clipping, the update, the 16-bit working copy and any
// in FP8 are one pass, so each value is read once and written once.
//
// Most rows of a table of words may never get a gradient. Their moments stay zero, and only the weights
// decay. Such a piece of a warp's values is "blank", and its moments are then neither read nor written.
//
// Constants
//     BLANKS    whether `blanks` is given: a byte for each warp, with a bit for each of its pieces
#include "optim/weight_codes.cuh"

constexpr int PIECES = CHUNK / (4 * THREADS);

DEVICE i64 piece_at(const TensorChunk& chunk, int piece) {
    return chunk.start + 4 * (piece * THREADS + threadIdx.x);
}

DEVICE u32 rounded_bits(int type, float x) {
    return type == FLOAT32 ? __float_as_uint(x) : type == FLOAT16 ? f16(x).bits : bf16(x).bits;
}

// Updates those of the `blank` pieces that have no gradient again, and returns them.
DEVICE u32 decay_blanks(const TensorChunk& chunk, u32 blank, float multiplier, float rate, float decay) {
    const TensorRow& row = chunk.row;
    float g[PIECES][4], p[PIECES][4];
    UNROLL
    for (int piece = 0; piece < PIECES; piece++) {
        if (!(blank >> piece & 1)) continue;
        load_any(row.grad, row.grad_type(), piece_at(chunk, piece), g[piece]);
        load_any(row.param, row.param_type(), piece_at(chunk, piece), p[piece]);
    }
    UNROLL
    for (int piece = 0; piece < PIECES; piece++) {
        if (!(blank >> piece & 1)) continue;
        bool has_gradient = false, shows = false;
        UNROLL
        for (int i = 0; i < 4; i++) {
            float old = p[piece][i];
            p[piece][i] -= rate * fmaf(decay, old, 0);  // with the bits of the whole formula
            has_gradient |= g[piece][i] * multiplier != 0;
            shows |= rounded_bits(row.working_type(), p[piece][i]) != rounded_bits(row.working_type(), old);
        }
        if (__any_sync(ALL_LANES, has_gradient)) {
            blank ^= 1 << piece;
            continue;
        }
        store_any(row.param, row.param_type(), piece_at(chunk, piece), p[piece]);
        if (row.working && __any_sync(ALL_LANES, shows))  // a step's decay seldom does, in 16 bits
            store_any(row.working, row.working_type(), piece_at(chunk, piece), p[piece]);
    }
    return blank;
}

DEVICE bool is_blank(const Values<4>& x) {
    u32 bits = 0;
    UNROLL
    for (int i = 0; i < 4; i++) bits |= __float_as_uint(x.m[i]) | __float_as_uint(x.v[i]);
    return __all_sync(ALL_LANES, !bits);
}

KERNEL __launch_bounds__(THREADS, 3)
    adam(const __grid_constant__ Table table, const __grid_constant__ Update update, int decoupled,
         u8* blanks, const Fp8Matrix* copies) {
    await_previous_kernel();
    TensorChunk chunk(table);
    if (!CODES && update.skipped()) return;
    const TensorRow& row = chunk.row;
    float2 corrections = update.corrections(row);
    float rate = update.rate(), multiplier = update.grad_multiplier();
    float m_scale = 1 / corrections.x, v_scale = 1 / corrections.y;
    float l2 = decoupled ? 0 : update.weight_decay, decay = decoupled ? update.weight_decay : 0;

    auto change = [&](i64 at, auto width) {
        constexpr int N = width.value;
        float g[N], v_max[N];
        load_any(row.grad, row.grad_type(), at, g);
        Values<N> x(row, at);
        if (row.v_max) load_any(row.v_max, row.moment_type(), at, v_max);
        UNROLL
        for (int i = 0; i < N; i++) {
            update.advance(g[i] * multiplier + l2 * x.p[i], x.m[i], x.v[i]);
            v_max[i] = row.v_max ? fmaxf(v_max[i], x.v[i]) : x.v[i];
            x.p[i] -= rate * (x.m[i] * m_scale / (sqrtf(v_max[i] * v_scale) + update.eps) + decay * x.p[i]);
        }
        x.store_moments(row, at);
        x.store_param(row, at);
        if (row.v_max) store_any(row.v_max, row.moment_type(), at, v_max);
        return x;
    };
    if (!BLANKS || !chunk.is_whole()) return change_weights(chunk, update, copies, change);

    u8* own = blanks + (i64(blockIdx.x) * THREADS + threadIdx.x) / 32;
    u32 before = *own, blank = 0;
    if (before && !l2 && update.eps > 0 && !row.v_max)
        blank = decay_blanks(chunk, before, multiplier, rate, decay);
    UNROLL
    for (int piece = 0; piece < PIECES; piece++)
        if (!(blank >> piece & 1)) blank |= is_blank(change(piece_at(chunk, piece), Width<4>())) << piece;
    if (blank != before && lane_id() == 0) *own = blank;
}
