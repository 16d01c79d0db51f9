// The multiplier for float32 on tensor cores. See multiplier.cuh.
//
// Each value is split into two TF32 parts of 11 bits, and only the product of the low parts is left out.
// That is an error of about 2^-22, against 2^-11 for plain TF32.
//
// Operands that lie along k are read in the instruction's order, in which a lane has k = t and t + 4. The
// rest are read in a fragment's order, 2t and 2t + 1.
#pragma once

static_assert(sizeof(T) == 4);
constexpr int DEPTH = 8;
using Word = float;

DEVICE float exchange(float sum) { return sum; }

struct Split {
    u32 high[4], low[4];

    // The tensor cores ignore a register's lowest 13 bits. Rounding the high part leaves the low one no bias.
    DEVICE Split(const float (&values)[4]) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            high[i] = __float_as_uint(values[i]) + 0x1000 & 0xffffe000;
            low[i] = __float_as_uint(values[i] - __uint_as_float(high[i]));
        }
    }
};

// To ldmatrix, a row of four values is one of eight halves.
template <class Operand> DEVICE Operand load_rows(const float* row) {
    u32 x[4];
    load_matrices(x, shared_address(row));
    return {{__uint_as_float(x[0]), __uint_as_float(x[1]), __uint_as_float(x[2]), __uint_as_float(x[3])}};
}

struct Left {
    float values[4];

    template <class Matrix> static DEVICE Left load(const Matrix& m, int row, int k) {
        return load_rows<Left>(m.at(row, k, lane_id() % 16, lane_id() / 16 * 4));
    }

    template <class Matrix> static DEVICE Left load_as_fragment(const Matrix& m, int row, int k) {
        auto pair = [&](int half) {
            return ::load<2>(m.at(row + 8 * half, k, fragment_row(), fragment_column()));
        };
        Vector<float, 2> top = pair(0), bottom = pair(1);
        return {{top[0], bottom[0], top[1], bottom[1]}};
    }

    template <class Matrix> static DEVICE Left load_transposed(const Matrix& m, int k, int row) {
        auto at = [&](int odd, int half) {
            return *m.at(k, row + 8 * half, fragment_column() + odd, fragment_row());
        };
        return {{at(0, 0), at(0, 1), at(1, 0), at(1, 1)}};
    }

    static DEVICE Left take(const Word* fragment, int k) {
        const Word* from = fragment + k / 2;
        return {{from[0], from[2], from[1], from[3]}};
    }
};

struct Right {
    float values[4];

    template <class Matrix> static DEVICE Right load(const Matrix& m, int k, int column) {
        auto at = [&](int odd, int half) {
            return *m.at(k, column + 8 * half, fragment_column() + odd, fragment_row());
        };
        return {{at(0, 0), at(1, 0), at(0, 1), at(1, 1)}};
    }

    template <class Matrix> static DEVICE Right load_transposed(const Matrix& m, int column, int k) {
        return load_rows<Right>(m.at(column, k, lane_id() / 16 * 8 + lane_id() % 8, (lane_id() & 8) / 2));
    }
};

DEVICE void mma_tf32(float* d, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

DEVICE void multiply(float* sums, const Left& left_operand, const Right& right_operand) {
    Split a(left_operand.values), b(right_operand.values);  // the compiler shares these between calls
    auto add = [&](const u32* left, const u32* right) {
        mma_tf32(sums, left, right);
        mma_tf32(sums + 4, left, right + 2);
    };
    add(a.low, b.high);
    add(a.high, b.low);
    add(a.high, b.high);
}
