// The frame of the three Hopper attention kernels. One block stays on each multiprocessor and takes
// tiles in turn, so the next tile's loads hide behind this one's arithmetic.
//
// Roles
//     consumers    ROWS / 64 warpgroups, 64 rows each; while one does softmax, another multiplies
//     producer     one thread of the last warpgroup, which issues all loads
// Barriers
//     tiles        a ring of TILE_BUFFERS: the operands that stay for a whole tile
//     steps        a ring of STAGES: the operands of one step
//     named 1      the consumers, to add up their bias sums
#pragma once
#include "attention_softmax.cuh"
#include "wgmma.cuh"

static_assert(HEAD <= WIDTH && HEAD % 8 == 0 && ROWS % 64 == 0);
constexpr int CONSUMERS = 32 * WARPS, THREADS = CONSUMERS + 128;
constexpr int DEPTH = ceil_div(HEAD, 16);  // of the score products, in instructions

using TileOperand = SharedTile<ROWS, WIDTH>;
using StepOperand = SharedTile<STEP, WIDTH>;
using Packed = u32[SCORES / 2];

struct Rings {
    Ring<TILE_BUFFERS> tiles;
    Ring<STAGES> steps;
};

// A map sees its matrix as [token][head][HEAD], so columns past HEAD load as zeros. Rows past the
// sequence's end are its neighbour's; they get no weight.
template <class Operand> DEVICE void load_head(Operand& to, const TensorMap& map, Barrier& done, const Tile& tile, int third, int row) {
    UNROLL for (int p = 0; p < Operand::PANELS; p++)
        load_box(to.panels[p], map, done, p * Operand::PANEL, third * tile.a.heads.value + tile.head, tile.start + row);
}

template <class Visit> DEVICE void for_each_tile(const Attention& a, Visit visit) {
    u32 items = a.sequences * a.heads.value * a.tiles.value;
    for (u32 item = blockIdx.x; item < items; item += gridDim.x) visit(Tile(a, item));
}

DEVICE void take_turn() { if (TURNS) sync_named(2 + warp_id() / 4, 256); }
DEVICE void pass_turn() { if (TURNS) arrive_named(2 + (warp_id() / 4 + 1) % (WARPS / 4), 256); }

template <class Produce, class Consume> DEVICE void run_roles(Rings& rings, Produce produce, Consume consume) {
    if (threadIdx.x == 0) {
        rings.tiles.init(WARPS);
        rings.steps.init(WARPS);
        publish_barriers();
    }
    __syncthreads();
    await_previous_kernel();
    if (warp_id() >= WARPS) {
        shrink_registers<WARPS == 8 ? 40 : 32>();
        if (warp_id() == WARPS && elect_one()) produce();
    } else {
        grow_registers<WARPS == 8 ? 232 : 160>();
        if (warp_id() / 4 == WARPS / 4 - 1) pass_turn();
        consume();
    }
}

DEVICE void load_fragments(u32 (&x)[DEPTH][4], const TileOperand& from) {
    UNROLL for (int k = 0; k < DEPTH; k++) load_matrices(x[k], from.fragment_address(threadIdx.x / 32 * 16, 16 * k));
}

// A warpgroup's rows of a tile operand. IN_REGISTERS spares shared memory's bandwidth, where they fit.
struct Resident {
    const TileOperand& tile;
    int first_row = warp_id() / 4 * 64;
    u32 fragments[DEPTH][4];

    DEVICE Resident(const TileOperand& tile) : tile(tile) {
        if (IN_REGISTERS) load_fragments(fragments, tile);
    }

    // Starts s = rows otherᵀ as a group of its own.
    DEVICE void start_scores(Scores& s, const StepOperand& other) const {
        begin_products();
        UNROLL for (int k = 0; k < DEPTH; k++) {
            if (IN_REGISTERS) wgmma<K_CONTIGUOUS>(s, fragments[k], other.descriptor(0, 16 * k), k);
            else wgmma<K_CONTIGUOUS>(s, tile.descriptor(first_row, 16 * k), other.descriptor(0, 16 * k), k);
        }
        commit_products();
    }
};

// Starts out += p other as a group of its own.
DEVICE void start_accumulate(Accumulator& out, Packed& p, const StepOperand& other) {
    pin(p), pin(out);
    begin_products();
    UNROLL for (int k = 0; k < STEP / 16; k++) wgmma<N_CONTIGUOUS>(out, p + 4 * k, other.descriptor(16 * k, 0), true);
    commit_products();
}

// Waits for all products, but only after `s` is computed. The assembler would move a bare wait above
// that arithmetic; it does not move it across the branch of a barrier, here one that has long passed.
DEVICE void await_products_after(Scores& s, Rings& rings, Cursor<STAGES> stage) {
    pin(s);
    if (FENCE) rings.steps.wait(stage);
    await_products<0>();
}

DEVICE void sync_consumers() { sync_named(1, CONSUMERS); }
