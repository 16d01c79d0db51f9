// The column sums of dq, dk and dv, which are the gradient of their bias. A block leaves one row of them.
#pragma once
#include "attention/attention_operands.cuh"

DEVICE float* partial_sums(const Gradients& g, const Tile& tile, int row, Third third) {
    return g.partial + (3 * i64(row) + third) * tile.hidden() + tile.head * HEAD;
}

DEVICE void clear_partial_sums(const Gradients& g, const Tile& tile, int row, Third third) {
#pragma unroll 1
    for (int column = threadIdx.x; BIAS_SUMS && column < HEAD; column += THREADS)
        partial_sums(g, tile, row, third)[column] = 0;
}

// A warp's sums of COLUMNS columns, over all the fragments that it stores.
template <int COLUMNS> struct BiasSums {
    float sums[COLUMNS / 16] = {};  // of each 16 columns, that of own_column()

    // Scales a fragment, stores it to `third` of dqkv from column `first` on, and adds it to the sums.
    DEVICE void store_and_add(float (&x)[COLUMNS / 2], float scale, const Tile& rows, const Gradients& g,
                              Third third, int first) {
        rows.store_gradient(x, scale, g, third, first);
        if (!BIAS_SUMS) return;
        bool inside[2] = {rows.row(0) < rows.length, rows.row(1) < rows.length};
        UNROLL
        for (int group = 0; group < COLUMNS / 16; group++) {
            float own[4];
            UNROLL
            for (int i = 0; i < 4; i++) {
                const float* top = x + 8 * group + i / 2 * 4 + i % 2;
                own[i] = (inside[0] ? top[0] : 0) + (inside[1] ? top[2] : 0);
            }
            sums[group] += sum_four_over_rows(own);
        }
    }

    // Adds up the block's warps, of which neighbours take the next COLUMNS of WIDTH. All threads call this
    // when they are done with the dynamic shared memory.
    DEVICE void finish(float* to) const {
        if (!BIAS_SUMS) return;
        constexpr int ACROSS = WIDTH / COLUMNS, DOWN = THREADS / 32 / ACROSS;
        static_assert(WIDTH <= THREADS);
        auto& warps = dynamic_memory<float[DOWN][WIDTH]>();
        int warp = threadIdx.x / 32;
        __syncthreads();
        if (fragment_row() % 2 == 0) {
            UNROLL
            for (int group = 0; group < COLUMNS / 16; group++)
                warps[warp / ACROSS][warp % ACROSS * COLUMNS + 16 * group + own_column()] = sums[group];
        }
        __syncthreads();
        if (int column = threadIdx.x; column < WIDTH && first_column() + column < HEAD) {
            float sum = 0;
            UNROLL
            for (int i = 0; i < DOWN; i++) sum += warps[i][column];
            to[first_column() + column] = sum;
        }
    }

private:
    static DEVICE int own_column() {
        return fragment_row() / 4 * 8 + fragment_column() + fragment_row() / 2 % 2;
    }

    // As `sum_over_rows`, for 16 columns. Two lanes end with each sum.
    static DEVICE float sum_four_over_rows(float (&x)[4]) {
        UNROLL
        for (int half = 2; half; half /= 2) {
            bool upper = lane_id() & 8 * half;
            UNROLL
            for (int i = 0; i < half; i++)
                x[i] = (upper ? x[i + half] : x[i]) +
                       __shfl_xor_sync(ALL_LANES, upper ? x[i] : x[i + half], 8 * half);
        }
        return x[0] + __shfl_xor_sync(ALL_LANES, x[0], 4);
    }
};
