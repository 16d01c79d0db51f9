// Each row's loss and its gradient, one block to a row.
//
// The first sweep finds the softmax's normalizer; the second writes the gradient, maybe over the logits.
// A thread keeps its first KEPT vectors in registers between the two: in 16 bits, all of BERT's vocabulary.
//
// Constants
//     ELEMENT          the type of the logits
//     VECTOR           neighbouring values that a thread moves at once
//     CLASS_WEIGHTS    whether a row's loss is multiplied by its label's weight
#include "common/common.cuh"

using Logits = Vector<T, VECTOR>;

KERNEL __launch_bounds__(512, CLASS_WEIGHTS ? 1 : 2)
    cross_entropy(const T* logits, const int* labels, const float* loss_weight, const float* loss_scale,
                  float* losses, T* dlogits, int columns, int classes, const float* class_weights) {
    await_previous_kernel();
    constexpr int KEPT = 16 / sizeof(T);
    int number = gridDim.x - 1 - blockIdx.x;  // the last rows are still in L2
    i64 start = i64(number) * columns;
    const T* row = logits + start;
    int first = threadIdx.x * VECTOR, stride = blockDim.x * VECTOR;
    Logits kept[KEPT];
    UNROLL
    for (int k = 0; k < KEPT; k++)
        kept[k] = load_once<VECTOR>(row + min(first + k * stride, columns - VECTOR));
    int label = labels[number], counted = label < 0 ? 0 : classes;

    auto sweep = [&](int end, auto visit) {
        auto widen = [&](int at, const Logits& in) {
            float x[VECTOR];
            UNROLL
            for (int i = 0; i < VECTOR; i++) x[i] = in[i];
            if (at + VECTOR > counted) {
                UNROLL
                for (int i = 0; i < VECTOR; i++)
                    if (at + i >= counted) x[i] = -INFINITE;
            }
            visit(at, x);
        };
        UNROLL
        for (int k = 0; k < KEPT; k++)
            if (first + k * stride < end) widen(first + k * stride, kept[k]);
#pragma unroll 2
        for (int at = first + KEPT * stride; at < end; at += stride) widen(at, load<VECTOR>(row + at));
    };

    float top = -3e38f, sum = 0;
    sweep(counted, [&](int, float (&x)[VECTOR]) {
        float before = top;
        UNROLL
        for (int i = 0; i < VECTOR; i++) top = fmaxf(top, x[i]);
        sum *= fast_exp2((before - top) * LOG2_E);
        UNROLL
        for (int i = 0; i < VECTOR; i++) sum += fast_exp2((x[i] - top) * LOG2_E);
    });
    float right = label < 0 ? 0.f : float(row[label]);  // read before the barriers, as it may be overwritten
    float row_top = block_max(top);
    sum = block_sum(sum * fast_exp2((top - row_top) * LOG2_E));
    auto row_weight = [&] {
        return CLASS_WEIGHTS && label >= 0 ? *loss_weight * class_weights[label] : *loss_weight;
    };
    if (threadIdx.x == 0) losses[number] = label < 0 ? 0 : row_weight() * (logf(sum) + (row_top - right));
    if (!dlogits) return;

    first = opaque(first);  // or the first sweep's offsets would be kept, and spill
    float scale = row_weight() * (loss_scale ? *loss_scale : 1), share = label < 0 ? 0 : scale / sum;
    sweep(columns, [&](int at, float (&x)[VECTOR]) {
        UNROLL
        for (int i = 0; i < VECTOR; i++)
            x[i] = fast_exp2((x[i] - row_top) * LOG2_E) * share - (at + i == label ? scale : 0);
        store<VECTOR>(dlogits + start + at, x);
    });
}
