// Single values of any type. float64 is taken apart as bits, because many GPUs have no arithmetic for it.
#pragma once

#include "tensor.hpp"

INLINE bool is_float(Type type) { return type <= FLOAT64; }

INLINE std::uint64_t load_bits(Tensor x) {
    switch (item_size(x.type)) {
        case 1:
            return *x.as<std::uint8_t>();
        case 2:
            return *x.as<std::uint16_t>();
        case 4:
            return *x.as<std::uint32_t>();
        default:
            return *x.as<std::uint64_t>();
    }
}

INLINE void store_bits(Tensor x, std::uint64_t bits) {
    switch (item_size(x.type)) {
        case 1:
            *x.as<std::uint8_t>() = bits;
            break;
        case 2:
            *x.as<std::uint16_t>() = bits;
            break;
        case 4:
            *x.as<std::uint32_t>() = bits;
            break;
        default:
            *x.as<std::uint64_t>() = bits;
    }
}

INLINE Index load_integer(Tensor x) {
    if (x.type == INT8) return *x.as<std::int8_t>();
    if (x.type == INT16) return *x.as<std::int16_t>();
    if (x.type == INT32) return *x.as<std::int32_t>();
    return load_bits(x);
}

INLINE float from_float64(std::uint64_t bits) {
    int exponent = bits >> 52 & 0x7ff;
    std::uint64_t fraction = bits & ((1ull << 52) - 1);
    float size = sycl::ldexp(float(fraction | 1ull << 52), exponent - 1075);
    if (exponent == 0x7ff && fraction) size = __builtin_nanf("");
    return bits >> 63 ? -size : size;
}

// The bits of ±whole · 2^exponent, rounded to nearest even.
INLINE std::uint64_t to_float64(bool negative, std::uint64_t whole, int exponent) {
    std::uint64_t sign = std::uint64_t(negative) << 63;
    if (!whole) return sign;
    int zeros = sycl::clz(whole);
    whole <<= zeros;
    std::uint64_t fraction = (whole >> 11) + ((whole & 0x7ff) + (whole >> 11 & 1) > 0x400);
    return sign | ((std::uint64_t(exponent + 1085 - zeros) << 52) + fraction);  // its top bit adds 1
}

INLINE std::uint64_t to_float64(float x) {
    std::uint64_t bits = same_bits<std::uint32_t>(x), fraction = bits & 0x7fffff;
    int exponent = bits >> 23 & 0xff;
    if (exponent == 0xff) return bits >> 31 << 63 | 0x7ffull << 52 | fraction << 29;
    return exponent ? to_float64(bits >> 31, fraction | 0x800000, exponent - 150)
                    : to_float64(bits >> 31, fraction, -149);
}

INLINE float load_float(Tensor x) {
    if (x.type == FLOAT64) return from_float64(load_bits(x));
    if (x.type == UINT64) return load_bits(x);
    return is_float(x.type) ? x.load(0, 1)[0] : float(load_integer(x));
}
