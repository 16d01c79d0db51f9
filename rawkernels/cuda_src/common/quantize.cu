// The FP8 codes of a few matrices, their transposes and their maxima, in one pass.
//
// A thread has one group of columns in four rows, chosen so that they make one word of a transposed group.
// Those words meet in shared memory, and leave it in rows of 128 bytes.
//
// Constants
//     ELEMENT     the type of the values
//     GRADIENT    whether the codes are E5M2
#include "common/fp8.cuh"

constexpr int SIDE = 128, THREADS = 256, GROUPS = SIDE / CODE_GROUP;

// `block` counts among the matrix's own.
DEVICE void quantize_matrix(const Fp8Matrix& m, int block, bool again) {
    // A column's groups are permuted, so that a store covers all banks.
    __shared__ uint4 columns[SIDE][GROUPS];
    Quantizer<GRADIENT> quantizer;
    if (!quantizer.begin(m.out, again, block == 0 && threadIdx.x == 0)) return;

    int group = threadIdx.x % GROUPS, word = lane_id() / GROUPS, warp = threadIdx.x / 32;
    int across = ceil_div(m.columns, SIDE), tiles = across * ceil_div(m.rows, SIDE);
    int counted = counted_rows(m.out, m.rows);
    float largest = 0;
    // From last to first: the kernel before has most likely left the last rows in L2.
    for (int tile = tiles - 1 - block; tile >= 0; tile -= m.blocks) {
        int top = tile / across * SIDE, left = tile % across * SIDE, column = left + CODE_GROUP * group;
        auto row_of = [&](int i) { return top + CODE_GROUP * warp + 2 * word + interleaved(i); };
        auto is_inside = [&](int i) { return row_of(i) < m.rows && column < m.columns; };

        Vector<T, 8> x[4][2] = {};
        UNROLL
        for (int i = 0; i < 4; i++) {
            const T* from = static_cast<const T*>(m.values) + i64(row_of(i)) * m.columns + column;
            if (is_inside(i)) {
                x[i][0] = load<8>(from);
                x[i][1] = load<8>(from + 8);
            }
        }
        u32 codes[4][4];  // by word of the group, and row
        UNROLL
        for (int i = 0; i < 4; i++) {
            const auto& [first, second] = x[i];
            float of_row = 0;
            UNROLL
            for (int j = 0; j < 8; j++) of_row = fmaxf(of_row, fmaxf(fabsf(first[j]), fabsf(second[j])));
            if (row_of(i) < counted) largest = fmaxf(largest, of_row);
            UNROLL
            for (int j = 0; j < 8; j += 2)
                codes[j / 2][i] = quantizer.encode(first[j], second[j], first[j + 1], second[j + 1]);
            if (m.out.codes && is_inside(i))
                *reinterpret_cast<uint4*>(m.out.codes + i64(row_of(i)) * m.columns + column) =
                    uint4{codes[0][i], codes[1][i], codes[2][i], codes[3][i]};
        }
        if (!m.out.transposed) continue;

        __syncthreads();  // the last tile has left
        UNROLL
        for (int j = 0; j < 4; j++) {
            transpose_bytes(codes[j]);
            UNROLL
            for (int i = 0; i < 4; i++) {
                uint4& to = columns[CODE_GROUP * group + interleaved(4 * j + i)][warp ^ group];
                reinterpret_cast<u32*>(&to)[word] = codes[j][i];
            }
        }
        __syncthreads();
        UNROLL
        for (int i = 0; i < SIDE; i += THREADS / GROUPS) {
            int own = i + threadIdx.x / GROUPS, row = top + CODE_GROUP * group;
            if (left + own < m.columns && row < m.rows)
                *reinterpret_cast<uint4*>(m.out.transposed + (left + own) * transposed_pitch(m.rows) + row) =
                    columns[own][group ^ own / CODE_GROUP];
        }
    }
    if (!again) leave_maximum(m.out, block, largest);
}

// The blocks of each follow those of the one before.
struct Matrices {
    Fp8Matrix all[5];
};

KERNEL __launch_bounds__(THREADS, 4) quantize(const __grid_constant__ Matrices matrices, int again) {
    int which = 0, block = blockIdx.x;
    while (block >= matrices.all[which].blocks) block -= matrices.all[which++].blocks;
    quantize_matrix(matrices.all[which], block, again);
}

// The second launch after an update, with a row of blocks for each tensor. No kernel writes `copies`.
KERNEL __launch_bounds__(THREADS) quantize_weights_again(const Fp8Matrix* copies) {
    if (Fp8Matrix m = copies[blockIdx.y]; m.columns) quantize_matrix(m, blockIdx.x, true);
}
