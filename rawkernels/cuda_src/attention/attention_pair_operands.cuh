// The operands of a pair of tiles, 64 queries i by 64 keys j, in shared memory. See attention_pair.cuh.
//
// Constants
//     DISTANCE_QK    whether a score is q . k + q . K[distance] + k . Q[distance]
//     RESIDENT       whether all operands stay in shared memory; if not, each product loads its own, WIDTH
//                    columns at a time
#pragma once
#include "attention/attention_operands.cuh"

constexpr int SIDE = 64;
constexpr int REACH = SIDE + 16;  // holds the 79 distances of 16 queries, or of 16 keys
static_assert(ROWS == SIDE && STEP == SIDE && FRAGMENTS == 1);
static_assert(HEAD <= WIDTH || !RESIDENT);
static_assert(!BOUNDED_AHEAD && GROUP == 1);

struct Inputs {
    const T* qkv;
    const T* dout;    // null in forward
    const T* tables;  // [2 * max_length][Q, K][heads][HEAD]
    int max_length;
};

// Without RESIDENT, the two of each kind share a place.
struct OperandMemory {
    StepOperand queries[1 + RESIDENT], keys[1 + RESIDENT];  // q and dout; k and v
#if DISTANCE_QK
    StepOperand bands[1 + RESIDENT][2];  // Q and K
#endif
};

// The addresses are opaque, or the compiler would keep those of all six operands through a loop, and spill.
template <class Matrix>
DEVICE void copy_rows(StepOperand* places, int place, const Matrix& from, int row, int column) {
    HeadCopy<SIDE> copy;
    StepOperand& to = places[opaque(place)];
    copy.start(to, from, opaque(row), opaque(column));
    copy.finish(to);
}

// One tile's rows of q, k, v or dout.
struct Rows {
    StepOperand& shared;
    HeadMatrix matrix;
    int tile = -1;

    DEVICE void move_to(int next) {
        if (RESIDENT && next != tile) copy_rows(&shared, 0, matrix, next * SIDE, 0);
        tile = next;
    }

    DEVICE void fetch(int column) const { copy_rows(&shared, 0, matrix, tile * SIDE, column); }
};

// The rows of a table for the pairs on one diagonal, which is the queries' tile less the keys'. The bands of
// neighbouring diagonals share half their rows, so half n of the table always lies in place n % 2.
struct Band {
    StepOperand* halves;
    GlobalMatrix<HEAD % PIECE == 0, u32> table;
    int diagonal = 1 << 30;

    DEVICE Band(OperandMemory& memory, const Inputs& inputs, int hidden, int head, Third third) {
#if DISTANCE_QK
        halves = memory.bands[RESIDENT * third];
        table = {inputs.tables + third * hidden + head * HEAD, 2 * hidden, 2 * inputs.max_length, HEAD};
#endif
    }

    DEVICE void move_to(int next) {
        UNROLL
        for (int half = next; half < next + 2; half++)
            if (DISTANCE_QK && RESIDENT && half != diagonal && half != diagonal + 1) copy_half(half, 0);
        diagonal = next;
    }

    DEVICE void fetch(int column) const {
        copy_half(diagonal, column);
        copy_half(diagonal + 1, column);
    }

    DEVICE const StepOperand& half_with(u32 row) const { return halves[(diagonal + row / SIDE) % 2]; }

private:
    DEVICE void copy_half(int half, int column) const {
        copy_rows(halves, half & 1, table, table.rows / 2 - (SIDE - 1) + half * SIDE, column);
    }
};

struct Bands {
    Band q, k;

    DEVICE Bands(OperandMemory& memory, const Inputs& inputs, int hidden, int head)
        : q(memory, inputs, hidden, head, QUERY), k(memory, inputs, hidden, head, KEY) {}
};

// Of a warp's 16 queries, and of its 16 keys.
DEVICE int first_of_warp() { return fragment_start(0); }

struct PairOperands {
    Tile tile;  // that of the queries
    Rows q, dout, k, v;
    Bands& bands;

    // `head` is any tile of the head.
    DEVICE PairOperands(OperandMemory& memory, Bands& bands, const Inputs& inputs, const Tile& head)
        : tile(head),
          q{memory.queries[0], third_of(inputs.qkv, head, QUERY)},
          dout{memory.queries[RESIDENT], head_of(inputs.dout, head, head.hidden())},
          k{memory.keys[0], third_of(inputs.qkv, head, KEY)},
          v{memory.keys[RESIDENT], third_of(inputs.qkv, head, VALUE)},
          bands(bands) {}

    DEVICE int first_key() const { return opaque(k.tile) * SIDE; }

    // Copies only what has changed.
    template <bool BACKWARD> DEVICE void start_copies(int query_tile, int key_tile) {
        tile.index = query_tile;
        q.move_to(query_tile);
        if (BACKWARD) dout.move_to(query_tile);
        k.move_to(key_tile);
        v.move_to(key_tile);
        bands.q.move_to(query_tile - key_tile);
        bands.k.move_to(query_tile - key_tile);
    }
};

// The gradients of both bands, by table and half. A warp has 16 rows of each.
using BandAccumulators = Accumulator[2][2][1];
