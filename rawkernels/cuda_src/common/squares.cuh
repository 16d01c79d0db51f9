// Sums of squares for the gradients' norm, which on Hopper two kernels take in different orders.
//
// Both round each aligned pair's sum alike, and go on in double precision. Their totals then differ by
// some 1e-15, which the norm's rounding to float32 hides. Most other cards add doubles slowly.
#pragma once
#include "common/common.cuh"

#if __CUDA_ARCH__ == 900
using Squares = double;
#else
using Squares = float;
#endif

template <int N> DEVICE void add_squares(Squares& sum, const float* x) {
    UNROLL
    for (int i = 0; i < N; i += 2) sum += fmaf(x[i], x[i], i + 1 < N ? __fmul_rn(x[i + 1], x[i + 1]) : 0);
}
