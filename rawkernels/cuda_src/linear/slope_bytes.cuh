// An activation's slopes as bytes, which is all that backward needs of it in FP8. rawkernels/numpy/fp8.py
// defines them. Both ways go through a float's low bits, which is quicker than converting integers.
#pragma once
#include "common/common.cuh"

constexpr float SLOPE_STEP = 21.f / 4096, ZERO_SLOPE = 26;

// The first in the low byte.
DEVICE u32 pack_slopes(float a, float b, float c, float d) {
    auto rounded = [](float slope) {
        return __float_as_uint(fmaf(slope, 1 / SLOPE_STEP, 0x1p23f + ZERO_SLOPE));
    };
    return __byte_perm(__byte_perm(rounded(a), rounded(b), 0x40), __byte_perm(rounded(c), rounded(d), 0x40),
                       0x5410);
}

DEVICE float unpack_slope(u32 word, int byte) {
    float raised = __uint_as_float(__byte_perm(word, __float_as_uint(0x1p15f), 0x7404 | byte << 4));
    return fmaf(raised, SLOPE_STEP, -(0x1p15f + ZERO_SLOPE) * SLOPE_STEP);
}
