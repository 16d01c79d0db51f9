// The gradients' norm in one pass, and from it the step's decisions: skip, clip and the next loss scale.
// They stay in device memory, so the host never has to look.
#include "optim/tensor_table.cuh"

enum { LOSS_SCALE, GRAD_SCALE, SKIP, GRAD_NORM, CLEAN_STEPS, OVERFLOWS, SKIPPED_STEPS };  // as in `_records`

KERNEL __launch_bounds__(THREADS) sum_squares(const __grid_constant__ Table table) {
    await_previous_kernel();
    TensorChunk chunk(table);
    float sum = 0;
    chunk.for_each([&](i64 at, auto width) {
        float g[width.value];
        load_any(chunk.row.grad, chunk.row.grad_type(), at, g);
        UNROLL
        for (int i = 0; i < width.value; i++) sum += g[i] * g[i];
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0) table.partial[blockIdx.x].x = sum;
}

// One block. A `window` of 0 leaves the loss scale alone.
KERNEL __launch_bounds__(1024) decide_step(const __grid_constant__ Table table, float* state, float max_norm,
                                           int window, int hysteresis, float minimum) {
    await_previous_kernel();
    double sum = 0;
    int chunks = table.first_chunk[table.count];
#pragma unroll 8
    for (int i = threadIdx.x; i < chunks; i += 1024) sum += table.partial[i].x;
    sum = block_sum(sum);
    if (threadIdx.x) return;

    float scale = state[LOSS_SCALE], norm = sqrt(sum) / scale;
    bool skip = !isfinite(norm);
    state[GRAD_NORM] = norm;
    state[SKIP] = skip;
    state[SKIPPED_STEPS] += skip;
    state[GRAD_SCALE] = max_norm > 0 ? scale * fmaxf(1, (norm + 1e-6f) / max_norm) : scale;
    if (!window) return;
    if (skip) {
        state[CLEAN_STEPS] = 0;
        if (++state[OVERFLOWS] >= hysteresis) state[LOSS_SCALE] = fmaxf(scale / 2, minimum);
    } else if (++state[CLEAN_STEPS] >= window) {
        state[LOSS_SCALE] = scale * 2;
        state[CLEAN_STEPS] = state[OVERFLOWS] = 0;
    }
}
