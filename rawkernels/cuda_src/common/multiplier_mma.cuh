// The multiplier for 16 bits: mma.sync and ldmatrix. See multiplier.cuh.
#pragma once

static_assert(sizeof(T) == 2);
constexpr int DEPTH = 16;
using Word = u32;

DEVICE float exchange(float sum) { return sum; }

// A lane's address for four 8 x 8 matrices, taken down and then across, or across and then down.
template <class Matrix> DEVICE u32 down_first(const Matrix& m, int row, int column) {
    return shared_address(m.at(row, column, lane_id() % 16, lane_id() / 16 * 8));
}

template <class Matrix> DEVICE u32 across_first(const Matrix& m, int row, int column) {
    return shared_address(m.at(row, column, lane_id() / 16 * 8 + lane_id() % 8, lane_id() & 8));
}

struct Left {
    u32 words[4];

    template <class Matrix> static DEVICE Left load(const Matrix& m, int row, int k) {
        Left x;
        load_matrices(x.words, down_first(m, row, k));
        return x;
    }

    template <class Matrix> static DEVICE Left load_as_fragment(const Matrix& m, int row, int k) {
        return load(m, row, k);
    }

    template <class Matrix> static DEVICE Left load_transposed(const Matrix& m, int k, int row) {
        Left x;
        load_matrices_transposed(x.words, across_first(m, k, row));
        return x;
    }

    static DEVICE Left take(const Word* fragment, int k) {
        const Word* from = fragment + k / 4;
        return {from[0], from[1], from[2], from[3]};
    }
};

struct Right {
    u32 words[4];

    template <class Matrix> static DEVICE Right load(const Matrix& m, int k, int column) {
        Right x;
        load_matrices_transposed(x.words, down_first(m, k, column));
        return x;
    }

    template <class Matrix> static DEVICE Right load_transposed(const Matrix& m, int column, int k) {
        Right x;
        load_matrices(x.words, across_first(m, column, k));
        return x;
    }
};

#define MMA_TYPES ".row.col.f32." QUOTE(ELEMENT) "." QUOTE(ELEMENT) ".f32 "

DEVICE void mma_k16(float* d, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k16" MMA_TYPES
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

DEVICE void mma_k8(float* d, const u32* a, u32 b) {
    asm("mma.sync.aligned.m16n8k8" MMA_TYPES "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(b));
}

DEVICE void multiply(float* sums, const Left& a, const Right& b) {
    if constexpr (MULTIPLIER == MMA_K16) {
        mma_k16(sums, a.words, b.words);
        mma_k16(sums + 4, a.words, b.words + 2);
    } else {
        UNROLL
        for (int half = 0; half < 2; half++) {
            mma_k8(sums, a.words + 2 * half, b.words[half]);
            mma_k8(sums + 4, a.words + 2 * half, b.words[2 + half]);
        }
    }
}
