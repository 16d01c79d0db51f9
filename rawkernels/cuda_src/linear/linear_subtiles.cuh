// What epilogues share that work through a warp's subtiles, of 16 x 64 values, in a rolled loop. Unrolled,
// the compiler would work far ahead of the stores and spill.
#pragma once
#include "linear/linear_pipeline.cuh"

constexpr int SUBTILES = HALVES * PANELS;  // in a warp's share of a tile

// Moves the subtile after number `i` to the first one's registers.
DEVICE void bring_next_subtile(Accumulators& sums, int i) {
    // Registers cannot be indexed by `i`, for which the compiler would trade an equal `next`.
    UNROLL
    for (int next = 1; next < SUBTILES; next++)
        if (opaque(next) == i + 1) {
            __syncwarp();  // keeps this a branch, where selects would move every subtile every time
            UNROLL
            for (int j = 0; j < 32; j++) sums[0][j] = sums[next % HALVES][next / HALVES * 32 + j];
        }
}

// A warp's `sum_over_rows` of 64 columns from `first` on, to [four for each row of tiles][columns].
DEVICE void flush_column_sums(float (&sums)[2], float* partial, const Product& p, int row, int first) {
    partial += i64(row / TILE_M * 4 + warp_id() % 4) * p.columns;
    UNROLL
    for (int group = 0; group < 2; group++) {
        if (int at = first + 32 * group + summed_column(); at < p.columns) partial[at] = sums[group];
        sums[group] = 0;
    }
}
