// Storage types, vector loads and warp sums. No toolkit header is included: NVRTC is all a user needs.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define UNROLL _Pragma("unroll")
#define QUOTE_(x) #x
#define QUOTE(x) QUOTE_(x)
#define INFINITE __int_as_float(0x7f800000)

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

constexpr DEVICE int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

// Named as PTX names them, so that QUOTE(ELEMENT) can be pasted into an instruction.
using f32 = float;

struct f16 {
    u16 bits;
    f16() = default;
    DEVICE f16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    DEVICE operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};

struct bf16 {
    u16 bits;
    bf16() = default;
    DEVICE bf16(float x) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
        u32 word = __float_as_uint(x);
        bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
    }
    DEVICE operator float() const { return __uint_as_float(u32(bits) << 16); }
};

#ifdef ELEMENT
using T = ELEMENT;  // the type of activations and weights
#endif

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// Two 16-bit values in a register, the first in its low half.
template <class E> DEVICE u32 pack(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    if constexpr (same<E, bf16>)
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
#else
    return E(low).bits | u32(E(high).bits) << 16;
#endif
}

template <class E> DEVICE float2 unpack(u32 pair) {
    if constexpr (same<E, bf16>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
    E low, high;
    low.bits = pair;
    high.bits = pair >> 16;
    return {low, high};
}

// N values that move as one access. They stay packed until read, which halves their registers.
template <class E, int N, bool PAIRS = sizeof(E) == 2 && N % 2 == 0> struct Vector;

template <class E, int N> struct alignas(N * sizeof(E) < 16 ? N * sizeof(E) : 16) Vector<E, N, false> {
    E values[N];
    DEVICE float operator[](int i) const { return values[i]; }
    DEVICE void set(const float* x) {
        UNROLL
        for (int i = 0; i < N; i++) values[i] = x[i];
    }
};

template <class E, int N> struct alignas(N * 2) Vector<E, N, true> {
    u32 pairs[N / 2];
    DEVICE float operator[](int i) const {
        return i % 2 ? unpack<E>(pairs[i / 2]).y : unpack<E>(pairs[i / 2]).x;
    }
    DEVICE void set(const float* x) {
        UNROLL
        for (int i = 0; i < N / 2; i++) pairs[i] = pack<E>(x[2 * i], x[2 * i + 1]);
    }
};

template <int N, class E> DEVICE Vector<E, N> load(const E* from) {
    return *reinterpret_cast<const Vector<E, N>*>(from);
}

template <int N, class E> DEVICE void store(E* to, const float* x) {
    Vector<E, N> v;
    v.set(x);
    *reinterpret_cast<Vector<E, N>*>(to) = v;
}

// For data that will not be wanted again soon, and should be the first to leave L2.
template <int N, class E> DEVICE Vector<E, N> load_once(const E* from) {
    if constexpr (N * sizeof(E) != 16)
        return load<N>(from);
    else
        return __builtin_bit_cast(Vector<E, N>, __ldcs(reinterpret_cast<const uint4*>(from)));
}

template <int N, class E> DEVICE void store_for_later(E* to, const float* x) {
    Vector<E, N> v;
    v.set(x);
    if constexpr (N * sizeof(E) != 16)
        *reinterpret_cast<Vector<E, N>*>(to) = v;
    else
        __stcs(reinterpret_cast<uint4*>(to), __builtin_bit_cast(uint4, v));
}

// x, but the compiler no longer knows it.
DEVICE int opaque(int x) {
    asm volatile("" : "+r"(x));
    return x;
}

DEVICE int lane_id() { return threadIdx.x % 32; }

template <int LANES = 32, class F> DEVICE F warp_sum(F x) {
    UNROLL
    for (int step = LANES / 2; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

template <int LANES = 32> DEVICE float warp_max(float x) {
    UNROLL
    for (int step = LANES / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

// Every warp of the block gives one value; lane i gets warp i's, or `fill`.
template <class F> DEVICE F gather_warps(F x, F fill) {
    __shared__ F values[32];
    __syncthreads();  // the previous call's readers are done
    if (lane_id() == 0) values[threadIdx.x / 32] = x;
    __syncthreads();
    return lane_id() < blockDim.x / 32 ? values[lane_id()] : fill;
}

template <class F> DEVICE F block_sum(F x) { return warp_sum(gather_warps(warp_sum(x), F(0))); }
DEVICE float block_max(float x) { return warp_max(gather_warps(warp_max(x), -INFINITE)); }

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// On Hopper a kernel is launched while the one before it drains. Every thread calls this before it
// touches global memory. No pointer is __restrict__, since such a load may be moved above the wait.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}
