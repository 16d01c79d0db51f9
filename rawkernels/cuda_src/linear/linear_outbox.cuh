// How an epilogue with several results stores them: each warp sends subtiles through a ring of its own.
//
// Constants
//     SUBTILE    columns of a subtile, 32 or 64. It has 16 rows.
//     OUTBOX     subtiles that a warp may have under way
#pragma once
#include "linear/linear_pipeline.cuh"

using Subtile = SharedTile<16, SUBTILE>;
using Packed = u32[SUBTILE / 4];  // a thread's share of one

DEVICE void pack_subtile(const float* x, Packed& packed) {
    UNROLL
    for (int i = 0; i < SUBTILE / 4; i++) packed[i] = pack<T>(x[2 * i], x[2 * i + 1]);
}

// Where this warp's first 16 rows of a tile start. Each further 16 are 64 below.
DEVICE int first_row_of_warp(int tile_row) { return tile_row + warp_id() % 4 * 16; }

struct Outbox {
    Subtile (&subtiles)[OUTBOX];
    SchedulingFence& scheduling_fence;
    PipelineState<OUTBOX> next;

    // The copy engine leaves out what lies beyond the map's matrix.
    DEVICE void send(Packed& values, const TensorMap& map, int row, int column) {
        Subtile& subtile = subtiles[next.index];
        next.advance();
        fence_operand(values);
        scheduling_fence.pass();  // or the compiler would work far ahead of the stores, and spill
        await_stores<OUTBOX - 1>();
        __syncwarp();
        UNROLL
        for (int n = 0; n < SUBTILE; n += 16) store_matrices(subtile.fragment_address(0, n), values + n / 4);
        fence_async();
        __syncwarp();
        if (elect_one()) {
            store_box(map, &subtile, column, row);
            commit_stores();
        }
    }
};
