// The gradients' norm, and from it the step's decisions: skip, clip and the next loss scale.
// They stay in device memory, so the host never has to look.
#include "common/squares.cuh"
#include "optim/tensor_table.cuh"

enum { LOSS_SCALE, GRAD_SCALE, SKIP, GRAD_NORM, CLEAN_STEPS, OVERFLOWS, SKIPPED_STEPS };  // as in `_records`

struct Gap {
    int first_block;  // after it
    int skipped;      // chunks, in it and those before
};

// In the table's chunks, where weight gradients have summed their own squares. They are in order.
struct alignas(8) Gaps {
    u8 bytes[2048];  // 256 of them

    DEVICE int chunk_of(int block) const {
        auto gaps = reinterpret_cast<const Gap*>(bytes);
        int last = 0;
        for (int step = 128; step; step /= 2)
            if (gaps[last + step].first_block <= block) last += step;
        return block + gaps[last].skipped;
    }
};

// Its sums follow the `tallied` ones of the weight gradients.
KERNEL __launch_bounds__(THREADS)
    sum_squares(const __grid_constant__ Table table, int tallied, const __grid_constant__ Gaps gaps) {
    await_previous_kernel();
    TensorChunk chunk(table, tallied ? gaps.chunk_of(blockIdx.x) : blockIdx.x);
    Squares sum = 0;
    chunk.for_each([&](i64 at, auto width) {
        float g[width.value];
        load_any(chunk.row.grad, chunk.row.grad_type(), at, g);
        add_squares<width.value>(sum, g);
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0) reinterpret_cast<double*>(table.partial)[tallied + blockIdx.x] = sum;
}

// One block. A `window` of 0 leaves the loss scale alone.
KERNEL __launch_bounds__(1024) decide_step(const double* squares, int count, float* state, float max_norm,
                                           int window, int hysteresis, float minimum) {
    await_previous_kernel();
    double sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += 1024) sum += squares[i];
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
