// The first `kept` columns of each row, scaled to one length, one warp to a row.
// Backward measures the row again, which costs less than a buffer of lengths.
//
// Constants
//     ELEMENT    the type of all arrays
#include "common/common.cuh"

constexpr float LEAST_LENGTH = 1e-12f;  // as in _records.py

DEVICE float dot(const T* a, const T* b, int count) {
    float sum = 0;
    for (int c = lane_id(); c < count; c += 32) sum += float(a[c]) * float(b[c]);
    return warp_sum(sum);
}

DEVICE float inverse_of(float length) { return 1 / (length < LEAST_LENGTH ? LEAST_LENGTH : length); }

KERNEL __launch_bounds__(128) l2_normalize(const T* x, T* out, int rows, int columns, int kept, float scale) {
    await_previous_kernel();
    i64 row = blockIdx.x * 4 + threadIdx.x / 32;
    if (row >= rows) return;
    x += row * columns;
    float factor = scale * inverse_of(sqrtf(dot(x, x, kept)));
    for (int c = lane_id(); c < kept; c += 32) out[row * kept + c] = x[c] * factor;
}

KERNEL __launch_bounds__(128) l2_normalize_backward(const T* dout, const T* x, T* dx, int rows, int columns,
                                                    int kept, float scale, int accumulate) {
    await_previous_kernel();
    i64 row = blockIdx.x * 4 + threadIdx.x / 32;
    if (row >= rows) return;
    dout += row * kept;
    x += row * columns;
    dx += row * columns;
    float length = sqrtf(dot(x, x, kept)), inverse = inverse_of(length);
    float along = length < LEAST_LENGTH ? 0 : dot(dout, x, kept) * inverse;
    for (int c = lane_id(); c < columns; c += 32) {
        float d = c < kept ? (dout[c] - along * (x[c] * inverse)) * (scale * inverse) : 0;
        dx[c] = accumulate ? dx[c] + d : d;
    }
}
