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

// A warp's sums over 64 rows from `row` on.
template <class Operand> DEVICE void sum_columns(float* to, const Operand& from, int row) {
    constexpr int LANES = WIDTH / 8, AT_ONCE = 32 / LANES;  // lanes to a row, and rows to a load
    int column = lane_id() % LANES * 8;
    float sums[8] = {};
#pragma unroll 1
    for (int end = row + 64; row < end; row += 16) {
        UNROLL
        for (int down = 0; down < 16; down += AT_ONCE) {
            u32 address = from.address(row, 0, down + lane_id() / LANES, column);
            auto x = load<8>(static_cast<const T*>(__cvta_shared_to_generic(address)));
            UNROLL
            for (int i = 0; i < 8; i++) sums[i] += x[i];
        }
    }
    UNROLL
    for (int i = 0; i < 8; i++) {
        UNROLL
        for (int other = LANES; other < 32; other *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], other);
    }
    if (lane_id() < HEAD / 8) store<8>(to + column, sums);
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
