// Writing a matrix in FP8, as rawkernels/_fp8.py describes it.
//
// Its scale depends on its largest value, which is known only once it is written. So a kernel that writes
// one is launched twice. The first launch tries the last pass's scale and leaves the maxima that it saw.
// The second nearly always finds that the scale suited them, and ends. Otherwise it does the work again.
#pragma once
#include "common/common.cuh"

struct Fp8 {
    u8* codes;       // may be null
    u8* transposed;  // likewise
    float* scale;
    const int* real_rows;  // likewise
    float* maxima;  // from the first launch to the second: `count` of them, and the scale that it tried
    int count;
};

// With its values, for quantize.cu.
struct Fp8Matrix {
    const void* values;
    Fp8 out;
    int rows;
    int columns;
    int blocks;  // that share it
};

constexpr int CODE_GROUP = 16;

// The value that lies at `place` in its group.
constexpr DEVICE int interleaved(int place) { return place / 2 + place % 2 * 8; }

// A group of codes, from their plain order to that one.
DEVICE uint4 interleave(uint4 x) {
    return {__byte_perm(x.x, x.z, 0x5140), __byte_perm(x.x, x.z, 0x7362), __byte_perm(x.y, x.w, 0x5140),
            __byte_perm(x.y, x.w, 0x7362)};
}

DEVICE i64 transposed_pitch(int rows) { return ceil_div(rows, CODE_GROUP) * CODE_GROUP; }

// Byte j of word i changes places with byte i of word j.
DEVICE void transpose_bytes(u32 (&x)[4]) {
    u32 low[2] = {__byte_perm(x[0], x[1], 0x5140), __byte_perm(x[2], x[3], 0x5140)};
    u32 high[2] = {__byte_perm(x[0], x[1], 0x7362), __byte_perm(x[2], x[3], 0x7362)};
    x[0] = __byte_perm(low[0], low[1], 0x5410);
    x[1] = __byte_perm(low[0], low[1], 0x7632);
    x[2] = __byte_perm(high[0], high[1], 0x5410);
    x[3] = __byte_perm(high[0], high[1], 0x7632);
}

// A thread's part in that, for E4M3 or a gradient's E5M2. One thread of the launch is the `leader`.
template <bool E5M2> struct Quantizer {
    float reciprocal;  // of the scale

    // In the first launch.
    DEVICE void try_last_scale(const Fp8& out, bool leader) {
        float scale = *out.scale;
        if (leader) out.maxima[out.count] = scale;
        reciprocal = 1 / scale;
    }

    // In the second, by all of a block's threads, in place of `await_previous_kernel`: whether the codes must
    // be written again. The next kernel may not start yet, since a library's could read the scale at once.
    DEVICE bool needs_new_scale(const Fp8& out, bool leader, float (&warps)[32]) {
#if __CUDA_ARCH__ >= 900
        asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
        float tried = out.maxima[out.count], largest = 0;
#pragma unroll 4
        for (int i = threadIdx.x; i < out.count; i += blockDim.x) largest = fmaxf(largest, out.maxima[i]);
        largest = warp_max(largest);
        if (lane_id() == 0) warps[threadIdx.x / 32] = largest;
        __syncthreads();
        float scale = settled_scale(tried, warp_max(lane_id() < blockDim.x / 32 ? warps[lane_id()] : 0));
        if (__all_sync(ALL_LANES, scale == tried)) return false;  // a vote shows that no warp diverges
        if (leader) *out.scale = scale;
        __threadfence();
        reciprocal = 1 / scale;
        return true;
    }

    // Either, for a kernel with static shared memory: whether this launch has work to do. It awaits the
    // previous kernel.
    DEVICE bool begin(const Fp8& out, bool again, bool leader) {
        __shared__ float warps[32];
        if (again) return needs_new_scale(out, leader, warps);
        await_previous_kernel();
        try_last_scale(out, leader);
        return true;
    }

    // Four codes, the first in the low byte.
    DEVICE u32 encode(float a, float b, float c, float d) const {
        u32 word;
        asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(encode(a, b)), "h"(encode(c, d)));
        return word;
    }

private:
    static constexpr float LEAST = E5M2 ? 64 : 16, MOST = E5M2 ? 57344 : 448;
    static constexpr int AIM = E5M2 ? 11 : 6, LEAST_EXPONENT = -100;

    static DEVICE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

    // rawkernels/numpy/fp8.py has the same rule.
    static DEVICE float settled_scale(float tried, float largest) {
        if (largest == INFINITE) return __int_as_float(0x7fffffff);
        if (largest == 0) return tried >= power_of_two(LEAST_EXPONENT) && tried < INFINITE ? tried : 1;
        if (LEAST * tried <= largest && largest <= MOST * tried) return tried;
        return power_of_two(max((__float_as_int(largest) >> 23) - 127 - AIM, LEAST_EXPONENT));
    }

    DEVICE u16 encode(float low, float high) const {
        u16 pair;
        low *= reciprocal;
        high *= reciprocal;
        if constexpr (E5M2)
            asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
        else
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
        return pair;
    }
};

// How many of the first rows set the scale.
DEVICE int counted_rows(const Fp8& out, int rows) { return out.real_rows ? min(*out.real_rows, rows) : rows; }

// By all of a block's threads, at the end of the first launch.
DEVICE void leave_maximum(const Fp8& out, int place, float largest) {
    largest = block_max(largest);
    if (threadIdx.x == 0) out.maxima[place] = largest;
}
