// LAMB on any number of tensors: advance the moments and measure, take each tensor's trust ratio, apply.
// The last pass derives the direction again from the moments, which is cheaper than storing it.
#include "optim/weight_codes.cuh"

DEVICE float direction(const Update& update, int eps_inside_sqrt, float p, float m, float v) {
    return m / (eps_inside_sqrt ? sqrtf(v + update.eps) : sqrtf(v) + update.eps) + update.weight_decay * p;
}

KERNEL __launch_bounds__(THREADS) lamb_measure(const __grid_constant__ Table table,
                                               const __grid_constant__ Update update, int eps_inside_sqrt) {
    await_previous_kernel();
    TensorChunk chunk(table);
    if (update.skipped()) return;
    float multiplier = update.grad_multiplier(), p_squares = 0, u_squares = 0;
    chunk.for_each([&](i64 at, auto width) {
        float g[width.value];
        load_any(chunk.row.grad, chunk.row.grad_type(), at, g);
        Values<width.value> x(chunk.row, at);
        UNROLL
        for (int i = 0; i < width.value; i++) {
            update.advance(g[i] * multiplier, x.m[i], x.v[i]);
            float u = direction(update, eps_inside_sqrt, x.p[i], x.m[i], x.v[i]);
            p_squares += x.p[i] * x.p[i];
            u_squares += u * u;
        }
        x.store_moments(chunk.row, at);
    });
    float2 sums = {block_sum(p_squares), block_sum(u_squares)};
    if (threadIdx.x == 0) table.partial[blockIdx.x] = sums;
}

// One block for each tensor.
KERNEL __launch_bounds__(THREADS)
    lamb_trust(const __grid_constant__ Table table, const __grid_constant__ Update update, float lowest,
               float highest, float* coefficients) {
    await_previous_kernel();
    if (update.skipped()) return;
    double p = 0, u = 0;
    for (int i = table.first_chunk[blockIdx.x] + threadIdx.x; i < table.first_chunk[blockIdx.x + 1];
         i += THREADS) {
        p += table.partial[i].x;
        u += table.partial[i].y;
    }
    p = block_sum(p);
    u = block_sum(u);
    if (threadIdx.x == 0)
        coefficients[blockIdx.x] = p == 0 || u == 0 ? 1 : fminf(fmaxf(sqrt(p / u), lowest), highest);
}

KERNEL __launch_bounds__(THREADS)
    lamb_apply(const __grid_constant__ Table table, const __grid_constant__ Update update,
               int eps_inside_sqrt, const float* coefficients, const Fp8Matrix* copies) {
    await_previous_kernel();
    TensorChunk chunk(table);
    if (!CODES && update.skipped()) return;
    float2 corrections = update.corrections(chunk.row);
    float rate = update.rate() * sqrtf(corrections.y) / corrections.x * coefficients[chunk.index];
    change_weights(chunk, update, copies, [&](i64 at, auto width) {
        Values<width.value> x(chunk.row, at);
        UNROLL
        for (int i = 0; i < width.value; i++)
            x.p[i] -= rate * direction(update, eps_inside_sqrt, x.p[i], x.m[i], x.v[i]);
        x.store_param(chunk.row, at);
        return x;
    });
}
