// Arrays as kernels see them: an address and a type that is known only at run time.
//
// The test of the type is uniform and costs little beside the memory traffic. In return one kernel
// serves every mix of types, and the driver has a third as much to compile.
#pragma once

#include "vectors.hpp"

// In the order of TYPES in sycl/arrays.py.
enum Type : Index {
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    FLOAT64,
    BOOL,
    INT8,
    UINT8,
    INT16,
    UINT16,
    INT32,
    UINT32,
    INT64,
    UINT64
};

INLINE int item_size(Type type) {
    if (type == FLOAT64 || type >= INT64) return 8;
    if (type == FLOAT32 || type >= INT32) return 4;
    return type >= BOOL && type <= UINT8 ? 1 : 2;
}

template <class T> INLINE T* pointer_to(std::uint64_t address) {
    return (__attribute__((opencl_global)) T*)address;
}

// Whole vectors at addresses that are aligned only as their elements are.
template <class T> struct __attribute__((packed, aligned(sizeof(T)), may_alias)) Unaligned {
    Vector<T> value;
};
template <class T> INLINE Vector<T> read(const T* from) { return ((const Unaligned<T>*)from)->value; }
template <class T> INLINE void write(T* to, Vector<T> x) { ((Unaligned<T>*)to)->value = x; }

// The first `count` lanes, for a count below WIDTH.
template <class T> SHARED Vector<T> read_part(const T* from, Index count) {
    Vector<T> x = 0;
#pragma unroll
    for (int i = 0; i < WIDTH - 1; ++i)
        if (i < count) x[i] = from[i];
    return x;
}

template <class T> SHARED void write_part(T* to, Index count, Vector<T> x) {
#pragma unroll
    for (int i = 0; i < WIDTH - 1; ++i)
        if (i < count) to[i] = x[i];
}

// bfloat16 is kept as its bits, because the runtime cannot load the library's own type.
INLINE Floats from_bfloat16(Vector<std::uint16_t> x) { return same_bits<Floats>(convert<Words>(x) << 16); }

INLINE Vector<std::uint16_t> to_bfloat16(Floats x) {
    Words bits = same_bits<Words>(x);
    Words nearest_even = bits + 0x7fffu + (bits >> 16 & 1u);
    return convert<Vector<std::uint16_t>>((x == x ? nearest_even : bits | 0x400000u) >> 16);
}

struct Tensor {
    std::uint64_t address;  // 0 if the array is absent
    Type type;

    INLINE explicit operator bool() const { return address != 0; }
    template <class T> INLINE T* as() const { return pointer_to<T>(address); }

    // The rest is for the three types that kernels compute in. `count` is how many values are left
    // from `at` on: a load gives zeros past them, and a store leaves that memory alone.

    INLINE Floats load(Index at, Index count) const {
        if (type == FLOAT32) return load_raw<float>(at, count);
        Vector<std::uint16_t> bits = load_raw<std::uint16_t>(at, count);
        return type == BFLOAT16 ? from_bfloat16(bits) : convert<Floats>(same_bits<Vector<_Float16>>(bits));
    }

    INLINE void store(Index at, Index count, Floats x) const {
        if (type == FLOAT32) return store_raw<float>(at, count, x);
        store_raw<std::uint16_t>(at, count,
                                 type == BFLOAT16
                                     ? to_bfloat16(x)
                                     : same_bits<Vector<std::uint16_t>>(convert<Vector<_Float16>>(x)));
    }

    INLINE void add(Index at, Index count, Floats x) const { store(at, count, load(at, count) + x); }

    // What `load` would give after `store`.
    INLINE Floats rounded(Floats x) const {
        if (type == FLOAT32) return x;
        return type == BFLOAT16 ? from_bfloat16(to_bfloat16(x))
                                : convert<Floats>(convert<Vector<_Float16>>(x));
    }

private:
    template <class T> INLINE Vector<T> load_raw(Index at, Index count) const {
        return __builtin_expect(count >= WIDTH, true) ? read(as<T>() + at) : read_part(as<T>() + at, count);
    }

    template <class T> INLINE void store_raw(Index at, Index count, Vector<T> x) const {
        if (__builtin_expect(count >= WIDTH, true))
            write(as<T>() + at, x);
        else
            write_part(as<T>() + at, count, x);
    }
};

// A float32 `Tensor` that is used in whole vectors only. It has no tests, which matters in a light loop.
struct PlainTensor : Tensor {
    INLINE Floats load(Index at, Index) const { return read(as<float>() + at); }
    INLINE void store(Index at, Index, Floats x) const { write(as<float>() + at, x); }
    INLINE Floats rounded(Floats x) const { return x; }
};

// Whether arrays with rows of this length can be `PlainTensor`s. An absent one can.
template <class... Tensors> INLINE bool are_plain(Index columns, Tensors... x) {
    return columns % WIDTH == 0 && ((x.type == FLOAT32) && ...);
}

// The sum of `count` float32 values, taken by the whole team.
INLINE float sum_floats(Tensor x, Index first, Index count) {
    Floats sum = 0.0f;
    for (Index i : my_vectors(count)) sum += Tensor{x.address, FLOAT32}.load(first + i, count - i);
    return team_sum(sum_lanes(sum));
}
