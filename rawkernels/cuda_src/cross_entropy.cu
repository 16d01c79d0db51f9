// Each row's loss and its gradient, one block to a row.
//
// The first sweep finds the softmax's normalizer; the second writes the gradient, maybe over the
// logits. Few rows are in flight, so the second sweep reads from L2.
#include "common.cuh"

KERNEL __launch_bounds__(512) cross_entropy(
    const T* logits, const int* labels, const float* weight, const float* loss_scale, float* losses, T* dlogits,
    int columns, int classes) {
    await_previous_kernel();
    const T* row = logits + i64(blockIdx.x) * columns;
    int label = labels[blockIdx.x], first = threadIdx.x * VECTOR, stride = blockDim.x * VECTOR;
    int counted = label < 0 ? 0 : classes;
    auto load_logits = [&](int at, float (&x)[VECTOR]) {
        auto in = load<VECTOR>(row + at);
        UNROLL for (int i = 0; i < VECTOR; i++) x[i] = at + i < counted ? in[i] : -INFINITE;
    };

    float top = -3e38f, sum = 0, x[VECTOR];
#pragma unroll 4
    for (int at = first; at < counted; at += stride) {
        load_logits(at, x);
        float before = top;
        UNROLL for (int i = 0; i < VECTOR; i++) top = fmaxf(top, x[i]);
        sum *= fast_exp2((before - top) * LOG2_E);
        UNROLL for (int i = 0; i < VECTOR; i++) sum += fast_exp2((x[i] - top) * LOG2_E);
    }
    float right = label < 0 ? 0.f : float(row[label]);  // read before the barriers, as it may be overwritten
    float row_top = block_max(top);
    sum = block_sum(sum * fast_exp2((top - row_top) * LOG2_E));
    if (threadIdx.x == 0) losses[blockIdx.x] = label < 0 ? 0 : *weight * (logf(sum) + (row_top - right));
    if (!dlogits) return;

    float scale = *weight * (loss_scale ? *loss_scale : 1), share = label < 0 ? 0 : scale / sum;
    for (int at = first; at < columns; at += stride) {
        load_logits(at, x);
        UNROLL for (int i = 0; i < VECTOR; i++)
            x[i] = fast_exp2((x[i] - row_top) * LOG2_E) * share - (at + i == label ? scale : 0);
        store<VECTOR>(dlogits + i64(blockIdx.x) * columns + at, x);
    }
}
