// A row held in the registers of a team of threads, and LayerNorm or an RMS norm on it.
//
// Each thread has CHUNKS vectors of it. If a team is several warps, all the block's threads sum together.
//
// Constants
//     ELEMENT    the type of activations and weights
//     COLUMNS    of a row
//     VECTOR     neighbouring values that a thread moves at once
//     TEAM       threads that share a row: whole warps
//     TEAMS      in a block
//     CENTRED    whether a norm subtracts the mean; if not, it is an RMS norm
//     SHIFT      whether a norm has one
#pragma once
#include "common/dropout.cuh"

static_assert(TEAM % 32 == 0 && COLUMNS % VECTOR == 0);
constexpr int THREADS = TEAMS * TEAM, TEAM_COLUMNS = TEAM * VECTOR;
constexpr int CHUNKS = ceil_div(COLUMNS, TEAM_COLUMNS);

using Chunk = Vector<T, VECTOR>;
using Row = float[CHUNKS][VECTOR];

DEVICE int team_id() { return threadIdx.x / TEAM; }
DEVICE int column_of(int chunk) { return (chunk * TEAM + threadIdx.x % TEAM) * VECTOR; }
DEVICE bool owns(int chunk) { return (chunk + 1) * TEAM * VECTOR <= COLUMNS || column_of(chunk) < COLUMNS; }

#define FOR_CHUNKS(c)                \
    UNROLL                           \
    for (int c = 0; c < CHUNKS; c++) \
        if (owns(c))
#define FOR_VECTOR(i) \
    UNROLL            \
    for (int i = 0; i < VECTOR; i++)

DEVICE Chunk load_chunk(const T* matrix, i64 row, int chunk) {
    return load<VECTOR>(matrix + row * COLUMNS + column_of(chunk));
}

DEVICE Chunk load_chunk_once(const T* matrix, i64 row, int chunk) {
    return load_once<VECTOR>(matrix + row * COLUMNS + column_of(chunk));
}

// `soon` says whether the next kernel reads it.
DEVICE void store_chunk(T* matrix, i64 row, int chunk, const float* x, bool soon = true) {
    T* to = matrix + row * COLUMNS + column_of(chunk);
    soon ? store<VECTOR>(to, x) : store_for_later<VECTOR>(to, x);
}

DEVICE void drop_chunk(float (&x)[VECTOR], const DropoutBits& bits, int row, int chunk) {
    u32 keep = bits.keep_columns(row, column_of(chunk));
    FOR_VECTOR (i) x[i] = bits.apply(x[i], keep, i);
}

// Two means over the row at once. Calls alternate `turn`, which saves a second barrier.
DEVICE float2 row_means(float a, float b, int turn) {
    float2 sums = {warp_sum(a), warp_sum(b)};
    if constexpr (TEAM > 32) {
        __shared__ float2 warps[2][TEAMS * TEAM / 32];
        if (lane_id() == 0) warps[turn][threadIdx.x / 32] = sums;
        __syncthreads();
        sums = {0, 0};
        UNROLL
        for (int w = 0; w < TEAM / 32; w++) {
            float2 part = warps[turn][team_id() * (TEAM / 32) + w];
            sums.x += part.x;
            sums.y += part.y;
        }
    }
    return {sums.x * (1.f / COLUMNS), sums.y * (1.f / COLUMNS)};
}

// Backward reads the sum as it was stored, so forward normalizes those same values.
DEVICE void round_to_storage(float (&x)[VECTOR]) {
    Chunk stored;
    stored.set(x);
    FOR_VECTOR (i) x[i] = stored[i];
}

// Subtracts the mean. Returns that and the reciprocal deviation.
DEVICE float2 centre(Row& x, float eps) {
    float sum = 0, squares = 0;
    FOR_CHUNKS (c)
        FOR_VECTOR (i) sum += x[c][i];
    float mean = CENTRED ? row_means(sum, 0, 0).x : 0;
    FOR_CHUNKS (c)
        FOR_VECTOR (i) {
            x[c][i] -= mean;
            squares += x[c][i] * x[c][i];
        }
    return {mean, rsqrtf(row_means(squares, 0, 1).x + eps)};
}

// Returns what `centre` does.
DEVICE float2 layer_norm(Row& x, const T* gain, const T* shift, float eps) {
    Chunk gains[CHUNKS], shifts[CHUNKS];
    FOR_CHUNKS (c) {
        gains[c] = load_chunk(gain, 0, c);
        if (SHIFT) shifts[c] = load_chunk(shift, 0, c);
    }
    float2 moments = centre(x, eps);
    FOR_CHUNKS (c)
        FOR_VECTOR (i) x[c][i] = x[c][i] * moments.y * gains[c][i] + (SHIFT ? shifts[c][i] : 0);
    return moments;
}
