// The products of the attention kernels that run before Hopper, or in float32.
//
// A `Products<N>` has N resident matrices, of which it takes the tile's rows, and two streamed ones,
// of which it takes a step's rows. All the block's threads call:
//     begin(step)               for each step in turn
//     scores(s, i)              s = resident[i] streamed[i]ᵀ
//     accumulate(out, p, i)     out += p streamed[i], for WIDTH columns from first_column() on
//
// Constants
//     TENSOR_CORES    whether the products use mma
//     SHARED_BYTES    the launch's dynamic shared memory
#pragma once
#include "attention/attention_softmax.cuh"

// One head of one sequence. Rows past its end read as zeros.
struct HeadMatrix {
    const T* data;
    int stride, length;

    DEVICE const T* at(int row, int column) const { return data + i64(row) * stride + column; }
    DEVICE float get(int row, int column) const {
        return row < length && column < HEAD ? float(*at(row, column)) : 0.f;
    }
};

DEVICE HeadMatrix head_of(const T* matrix, const Tile& tile, int stride) {
    return {matrix + i64(tile.start) * stride + tile.head * HEAD, stride, tile.length};
}

DEVICE HeadMatrix third_of(const T* qkv, const Tile& tile, Third third) {
    return head_of(qkv + third * tile.hidden(), tile, 3 * tile.hidden());
}

// A head wider than WIDTH is split over blockIdx.y, and each part computes the scores for itself.
DEVICE int first_column() { return HEAD > WIDTH ? blockIdx.y * WIDTH : 0; }

extern __shared__ uint4 dynamic_memory[];

#if TENSOR_CORES
#include "attention/attention_mma.cuh"
#else
#include "attention/attention_plain.cuh"
#endif
