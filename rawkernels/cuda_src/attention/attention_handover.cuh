// How a step's ds passes from the warpgroups that compute dk and dv to the one that computes dq. The kernel's
// `Memory` has an array `ds` of SharedGradient, and a `ds_ring` for it.
#pragma once
#include "attention/attention_keys.cuh"

static_assert(GROUP == 1 && ROWS == 2 * STEP && STEP == 64 && OVERLAP_STEPS);
constexpr int QUERY_WARP = WARPS, PRODUCER_WARP = WARPS + 4, JOINT_THREADS = THREADS + 128;

using SharedGradient = SharedTile<STEP, ROWS>;

// Keys past the end may have any weight.
template <int N> DEVICE void clear_past_end(u32 (&packed)[N], const Tile& tile) {
    if (tile.first_row() + ROWS <= tile.length) return;
    __syncwarp();  // keeps this a branch, where selects would cost every tile
    UNROLL
    for (int i = 0; i < N; i++)
        if (tile.row(i % 2) >= tile.length) packed[i] = 0;
}

// The keys' side, for `KeyPipeline::multiply`.
template <class Memory, int BUFFERS> struct Handover {
    static constexpr bool LATE_DELTA = true;  // registers are shorter with a third warpgroup
    static constexpr bool EXPONENTIALS_FIRST = BUFFERS == 1 && !DROPOUT;  // elsewhere that costs time

    Memory& m;
    PipelineState<BUFFERS> ds_stage;

    DEVICE Handover(Memory& m) : m(m) {}

    DEVICE void store(const Tile& tile, Packed& ds) {
        clear_past_end(ds, tile);
        m.ds_ring.wait_until_free(ds_stage);
        UNROLL
        for (int n = 0; n < STEP; n += 16)
            store_matrices_transposed(m.ds[buffer()].transposed_address(n, 16 * tile.warp), ds + n / 4);
    }

    DEVICE void publish() {
        fence_async();
        m.ds_ring.full[buffer()].arrive();
        ds_stage.advance();
    }

private:
    DEVICE u32 buffer() const { return BUFFERS == 1 ? 0 : ds_stage.index; }
};

// The queries' side: dq = ds k, or dq += ds k.
DEVICE void multiply_by_keys(Accumulator& dq, const SharedGradient& ds, const TileOperand& k, bool add) {
    if (add) fence_operand(dq);
    begin_products();
    UNROLL
    for (int key = 0; key < ROWS; key += 16)
        wgmma<N_CONTIGUOUS>(dq, ds.descriptor(0, key), k.descriptor(key, 0), add || key);
    commit_products();
    await_products<0>();
    fence_operand(dq);
}
