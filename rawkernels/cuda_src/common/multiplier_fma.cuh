// The multiplier for float32 in multiply-adds, for cards whose TF32 is absent or too slow to split
// products over. A thread holds the operands of its own sums in registers. See multiplier.cuh.
//
// Operands that lie along k are read in that order. For the rest, the eight values of a `multiply` are those
// that one lane of four holds of a fragment's 32 columns, so that a rolled loop can take them from it.
#pragma once

static_assert(sizeof(T) == 4);
constexpr int DEPTH = 8;
using Word = float;

// Shared memory serves a wide load twice as fast if lanes 1 apart, or else 2 apart, read the same address.
// In a fragment's layout only the left operand would. So a lane multiplies for the one whose number is its
// own with bits 1 and 2 exchanged, and the two then trade their sums.
DEVICE int partner() { return lane_id() ^ (lane_id() / 2 ^ lane_id() / 4) % 2 * 6; }
DEVICE int product_row() { return partner() / 4; }
DEVICE int product_column() { return partner() % 4 * 2; }

DEVICE float exchange(float sum) { return __shfl_sync(ALL_LANES, sum, partner()); }

// DEPTH values of an operand's row or column.
struct Line {
    float values[DEPTH];

    template <class Matrix> DEVICE void load(const Matrix& m, int row, int down, int k) {
        UNROLL
        for (int i = 0; i < DEPTH; i += PIECE) {
            Piece piece = load_piece(m.at(row, k, down, i));
            UNROLL
            for (int j = 0; j < PIECE; j++) values[i + j] = piece[j];
        }
    }
};

// Value i of the DEPTH from `k` on, in a matrix that lies across k.
template <class Matrix> DEVICE const float* across_k(const Matrix& m, u32 k, int i, int column, int across) {
    return m.at(k / 32 * 32 + i / 2 * 8, column, k % 32 / DEPTH * 2 + i % 2, across);
}

struct Left {
    Line rows[2];

    template <class Matrix> static DEVICE Left load(const Matrix& m, int row, int k) {
        Left x;
        UNROLL
        for (int r = 0; r < 2; r++) x.rows[r].load(m, row + 8 * r, product_row(), k);
        return x;
    }

    template <class Matrix> static DEVICE Left load_transposed(const Matrix& m, int k, int row) {
        Left x;
        UNROLL
        for (int i = 0; i < 2 * DEPTH; i++)
            x.rows[i % 2].values[i / 2] = *across_k(m, k, i / 2, row + i % 2 * 8, product_row());
        return x;
    }

    static DEVICE Left take(const Word* fragment, int k) {
        Left x;
        UNROLL
        for (int i = 0; i < 2 * DEPTH; i++)
            x.rows[row_half(i)].values[i / 4 * 2 + i % 2] =
                __shfl_sync(ALL_LANES, fragment[i], 4 * product_row() + k / DEPTH);
        return x;
    }
};

struct Right {
    Line columns[4];

    template <class Matrix> static DEVICE Right load(const Matrix& m, int k, int column) {
        Right x;
        UNROLL
        for (int i = 0; i < DEPTH; i++) {
            UNROLL
            for (int n = 0; n < 2; n++) {
                auto pair = ::load<2>(across_k(m, k, i, column + 8 * n, product_column()));
                x.columns[2 * n].values[i] = pair[0];
                x.columns[2 * n + 1].values[i] = pair[1];
            }
        }
        return x;
    }

    template <class Matrix> static DEVICE Right load_transposed(const Matrix& m, int column, int k) {
        Right x;
        UNROLL
        for (int i = 0; i < 4; i++) x.columns[i].load(m, column + i / 2 * 8, product_column() + i % 2, k);
        return x;
    }
};

DEVICE void multiply(float* sums, const Left& a, const Right& b) {
    UNROLL
    for (int k = 0; k < DEPTH; k++) {
        UNROLL
        for (int i = 0; i < 8; i++)
            sums[i] = fmaf(a.rows[row_half(i)].values[k], b.columns[i / 4 * 2 + i % 2].values[k], sums[i]);
    }
}
