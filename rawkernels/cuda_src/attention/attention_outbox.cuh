// How the joint backward's results leave. Warps that multiply only put them into shared memory, in 16 bits.
// Another warp hands them to the copy engine, and sums their columns for the bias.
#pragma once
#include "attention/attention_handover.cuh"

// A warp's 16 rows of a gradient.
struct FinishedRows {
    u32 packed[WIDTH / 4];

    DEVICE FinishedRows(const Accumulator& x, float scale) {
        UNROLL
        for (int i = 0; i < WIDTH / 4; i++) packed[i] = pack<T>(x[2 * i] * scale, x[2 * i + 1] * scale);
    }

    template <class Operand> DEVICE void put(Operand& to, int row) const {
        UNROLL
        for (int n = 0; n < WIDTH; n += 16) store_matrices(to.fragment_address(row, n), packed + n / 4);
    }
};

// A warp's sums over 64 rows from `row` on, as a product with ones.
template <class Operand> DEVICE void sum_columns(float* to, const Operand& from, int row) {
#pragma unroll 1
    for (int first = 0; first < HEAD; first += 16) {
        float sums[4] = {};
        UNROLL
        for (int down = 0; down < 64; down += 16) {
            u32 x[4];
            load_matrices_transposed(x, from.transposed_address(row + down, first));
            asm("mma.sync.aligned.m16n8k16.row.col.f32." QUOTE(ELEMENT) "." QUOTE(
                    ELEMENT) ".f32"
                             " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %8}, {%0, %1, %2, %3};"
                : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(pack<T>(1, 1)));
        }
        int half = lane_id() % 4, column = first + 8 * half + fragment_row();
        if (half < 2 && column < HEAD) to[column] = half ? sums[2] : sums[0];
    }
}

// One warp's way to send results. It may reuse their shared memory after `await_sent`.
struct Outbox {
    const TensorMap& dqkv_steps;
    const Gradients& g;

    // 64 rows of `from`, which are the sequence's from 64 `step` on. Those past its end must hold zeros.
    template <class Operand>
    DEVICE void send(Tile tile, Third third, int step, const Operand& from, int row) const {
        if (!CODES && lane_id() == 0)
            store_box(dqkv_steps, from.panels[0][row], box_corner(tile, third, step * STEP, 0), EVICT_FIRST);
        if (!BIAS_SUMS) return;
        tile.warp = step % 2 * 4;
        float* sums = tile.partial(g, step / 2, third);
        if (third != KEY) return sum_columns(sums, from, row);
        // Here a key bias shifts all of a query's scores alike, so its gradient is exactly zero.
#pragma unroll 1
        for (int column = lane_id(); column < HEAD; column += 32) sums[column] = 0;
    }

    DEVICE void await_sent() const {
        commit_stores();
        await_stores<0>();
        fence_async();
    }
};
