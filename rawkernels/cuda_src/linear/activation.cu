// The activation as passes of its own, for products that cannot hold it in their epilogue.
//
// Constants
//     ELEMENT    the type of all matrices
//     VECTOR     neighbouring values that a thread moves at once
#include "linear/activation.cuh"

// `out` may be `preactivation`. Rows go from last to first, as in add_norm.cu.
KERNEL __launch_bounds__(256) activation(const T* preactivation, T* out, i64 size) {
    await_previous_kernel();
    i64 at = (i64(gridDim.x - 1 - blockIdx.x) * 256 + threadIdx.x) * VECTOR;
    if (at >= size) return;
    auto in = load_once<VECTOR>(preactivation + at);
    float values[VECTOR];
    UNROLL
    for (int i = 0; i < VECTOR; i++) values[i] = activate(in[i]).value;
    store<VECTOR>(out + at, values);
}

// out = dy * slope(preactivation), rebuilt = value(preactivation), and one row of column sums for each
// blockIdx.y. With the identity it only sums.
// A warp spans 32 vectors of a row, and the eight warps take rows in turn.
KERNEL __launch_bounds__(256) activation_backward(const T* dy, const T* preactivation, T* out, T* rebuilt,
                                                  float* partial, int rows, int columns) {
    await_previous_kernel();
    constexpr int BATCH = ACTIVATION == identity ? 4 : 2;  // rows in flight
    int first = blockIdx.x * 32 * VECTOR, column = first + lane_id() * VECTOR, warp = threadIdx.x / 32;
    int stride = gridDim.y * 8;
    float sums[VECTOR] = {};

    for (int row = blockIdx.y * 8 + warp; row < rows && column < columns; row += BATCH * stride) {
        Vector<T, VECTOR> dys[BATCH], preactivations[BATCH];
        auto at = [&](int b) { return i64(row + b * stride) * columns + column; };
        UNROLL
        for (int b = 0; b < BATCH; b++)
            if (row + b * stride < rows) {
                dys[b] = load<VECTOR>(dy + at(b));
                if (ACTIVATION != identity) preactivations[b] = load<VECTOR>(preactivation + at(b));
            }
        UNROLL
        for (int b = 0; b < BATCH; b++)
            if (row + b * stride < rows) {
                float d[VECTOR], values[VECTOR];
                UNROLL
                for (int i = 0; i < VECTOR; i++) {
                    Activated a = activate(ACTIVATION == identity ? 0.f : preactivations[b][i]);
                    values[i] = a.value;
                    d[i] = dys[b][i] * a.slope;
                    sums[i] += d[i];
                }
                if (ACTIVATION != identity) store<VECTOR>(out + at(b), d);
                if (rebuilt) store<VECTOR>(rebuilt + at(b), values);
            }
    }

    __shared__ float warps[8][32 * VECTOR];
    UNROLL
    for (int i = 0; i < VECTOR; i++) warps[warp][lane_id() * VECTOR + i] = sums[i];
    __syncthreads();
    if (threadIdx.x >= 32 * VECTOR || first + threadIdx.x >= columns) return;
    float sum = 0;
    UNROLL
    for (int w = 0; w < 8; w++) sum += warps[w][threadIdx.x];
    partial[i64(blockIdx.y) * columns + first + threadIdx.x] = sum;
}
