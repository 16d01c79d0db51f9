// Adam and AdamW on any number of tensors. Unscaling, clipping, the update, the 16-bit working copy and any
// in FP8 are one pass, so each value is read once and written once.
#include "optim/weight_codes.cuh"

KERNEL __launch_bounds__(THREADS, 3)
    adam(const __grid_constant__ Table table, const __grid_constant__ Update update, int decoupled,
         const Fp8Matrix* copies) {
    await_previous_kernel();
    TensorChunk chunk(table);
    if (!CODES && update.skipped()) return;
    const TensorRow& row = chunk.row;
    float2 corrections = update.corrections(row);
    float rate = update.rate(), multiplier = update.grad_multiplier();
    float m_scale = 1 / corrections.x, v_scale = 1 / corrections.y;
    float l2 = decoupled ? 0 : update.weight_decay, decay = decoupled ? update.weight_decay : 0;

    change_weights(chunk, update, copies, [&](i64 at, auto width) {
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
    });
}
