// The frame of the Hopper attention kernels, each of which lists its roles and barriers. One block stays on
// each multiprocessor and takes tiles in turn, so the next tile's loads hide behind this one's arithmetic.
//
// Constants
//     TILE_BUFFERS    copies of the operands that last for a whole tile
//     STAGES          copies of the operands of one step
#pragma once
#include "attention/attention_codes.cuh"
#include "attention/attention_softmax.cuh"

static_assert(HEAD <= WIDTH && HEAD % 8 == 0 && ROWS % 64 == 0);
constexpr int THREADS = 32 * WARPS + 128;
constexpr int DEPTH = ceil_div(HEAD, 16);  // of the score products, in instructions

using TileOperand = SharedTile<ROWS, WIDTH>;
using StepOperand = SharedTile<STEP, WIDTH>;
using Packed = u32[SCORES / 2];

struct Rings {
    Ring<TILE_BUFFERS> tiles;
    Ring<STAGES> steps;
    SchedulingFence scheduling_fence;

    DEVICE void init(int tile_readers = 32 * WARPS) {
        tiles.init(tile_readers);
        steps.init(32 * WARPS);
        scheduling_fence.init();
    }
};

// Columns past HEAD and rows past the sequence's end load as zeros, so no NaN comes from a neighbour. The
// copy engine only knows the bounds of an axis, so a map has two for the tokens: where the sequence ends,
// and a window of whole tiles that ends there.
DEVICE int4 box_corner(const Tile& tile, Third third, int row, int column) {
    int head = tile.heads_before(third) + tile.third_head(third),
        in_window = tile.a.tiles.value * ROWS - tile.length + row;
    return {column, head, in_window, int(tile.start) + tile.length};
}

template <class Operand>
DEVICE void load_head(Operand& to, const TensorMap& map, Barrier& done, const Tile& tile, Third third,
                      int row, Eviction eviction = EVICT_NORMAL) {
    UNROLL
    for (int p = 0; p < Operand::PANELS; p++)
        load_box(to.panels[p], map, done, box_corner(tile, third, row, p * Operand::PANEL), eviction);
}

// Each kernel starts at the end of the tokens where the one before it stopped, which is still in L2.
enum Order { FIRST_TO_LAST, LAST_TO_FIRST };

template <Order order, class Visit> DEVICE void for_each_tile(const Attention& a, Visit visit) {
    u32 items = a.sequences * a.heads.value * a.tiles.value;
    auto item = [&](u32 i) { return order == FIRST_TO_LAST ? i : items - 1 - i; };
    int2 next = Tile::bounds(a, item(blockIdx.x));  // loaded a tile ahead
    for (u32 i = blockIdx.x; i < items; i += gridDim.x) {
        Tile tile(a, item(i), next);
        next = Tile::bounds(a, item(min(i + gridDim.x, items - 1)));
        visit(tile);
    }
}

template <class Produce, class Consume>
DEVICE void run_roles(Rings& rings, Produce produce, Consume consume) {
    if (threadIdx.x == 0) {
        rings.init();
        publish_barriers();
    }
    __syncthreads();
    await_previous_kernel();
    if (warp_id() >= WARPS) {
        shrink_registers<WARPS == 8 ? 24 : 32>();
        if (warp_id() == WARPS && elect_one()) produce();
    } else {
        grow_registers<WARPS == 8 ? 240 : 160>();
        consume();
    }
}

// Starts s = rows otherᵀ as a group of its own, for this warpgroup's rows of a tile operand.
// They are read from shared memory each time: ptxas 13.0 can give a left operand's registers to other
// values once a product has finished, although the next turn of the loop still needs them.
DEVICE void start_scores(Scores& s, const TileOperand& rows, int first_row, const StepOperand& other) {
    begin_products();
    UNROLL
    for (int k = 0; k < DEPTH; k++)
        wgmma<K_CONTIGUOUS>(s, rows.descriptor(first_row, 16 * k), other.descriptor(0, 16 * k), k);
    commit_products();
}

// Starts out += p other as a group of its own.
DEVICE void start_accumulate(Accumulator& out, Packed& p, const StepOperand& other) {
    fence_operand(p);
    fence_operand(out);
    begin_products();
    UNROLL
    for (int k = 0; k < STEP / 16; k++)
        wgmma<N_CONTIGUOUS>(out, p + 4 * k, other.descriptor(16 * k, 0), true);
    commit_products();
}

DEVICE void sync_warpgroup() { sync_named(1 + warp_id() / 4, 128); }

// Scales a warpgroup's rows of dq, and stores their codes.
DEVICE void store_query_codes(Accumulator& dq, const Tile& rows, const Gradients& g, const CodeWriter& writer,
                              StagedCodes& staged) {
    GradientCodes codes{rows, g, QUERY, staged};
    sync_warpgroup();  // `staged` is free
    codes.put(writer, dq, SCALE * dropout_scale(rows.a));
    sync_warpgroup();
    codes.send();
}
