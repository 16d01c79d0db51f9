// Turns a bias by distance, [2 * max_length, heads], into what attention adds to its unscaled scores: for
// each head and distance, that bias and the next lower one's, so that two neighbouring scores take one load.
// Zeros on both sides spare the tiles any bounds.
//
// Constants
//     ELEMENT    the type of the bias
#include "common/common.cuh"

// blockIdx.y is the head, and distance 0 lies in the middle of its row.
KERNEL __launch_bounds__(256)
    prepare_distance_bias(const T* bias, float2* out, int max_length, float unscale) {
    await_previous_kernel();
    int size = gridDim.x * 256, own = blockIdx.x * 256 + threadIdx.x;
    auto of = [&](int distance) {
        u32 row = max_length + distance;
        return row < 2 * max_length ? unscale * bias[row * gridDim.y + blockIdx.y] : 0;
    };
    out[blockIdx.y * size + own] = {of(own - size / 2), of(own - size / 2 - 1)};
}
