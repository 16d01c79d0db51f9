// An activation that leaves its slopes as bytes, and its backward, in place after an FP8 product of cuBLASLt.
//
// Constants
//     ELEMENT    the type of the values
#include "linear/activation.cuh"
#include "linear/slope_bytes.cuh"

constexpr int THREADS = 256;

// `slopes` may be null.
KERNEL __launch_bounds__(THREADS) activate_keeping_slopes(T* x, uint2* slopes, i64 vectors) {
    await_previous_kernel();
    i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (at >= vectors) return;
    Vector<T, 8> given = load<8>(x + 8 * at);
    float values[8], s[8];
    UNROLL
    for (int i = 0; i < 8; i++) {
        Activated a = activate(given[i]);
        values[i] = a.value;
        s[i] = a.slope;
    }
    store<8>(x + 8 * at, values);
    if (slopes) slopes[at] = {pack_slopes(s[0], s[1], s[2], s[3]), pack_slopes(s[4], s[5], s[6], s[7])};
}

KERNEL __launch_bounds__(THREADS) apply_slopes(T* d, const uint2* slopes, i64 vectors) {
    await_previous_kernel();
    i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (at >= vectors) return;
    Vector<T, 8> given = load<8>(d + 8 * at);
    uint2 words = slopes[at];
    float values[8];
    UNROLL
    for (int i = 0; i < 8; i++) values[i] = given[i] * unpack_slope(i < 4 ? words.x : words.y, i % 4);
    store<8>(d + 8 * at, values);
}
