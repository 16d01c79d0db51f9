// The frame of the products on mma.sync, each of which brings its own epilogue.
//
// Each warp takes WARP_M x 64 of a block's tile. Its results pass through shared memory, so that the
// epilogue reads and writes whole lines.
//
// Constants
//     ELEMENT     the type of all matrices
//     BACKWARD    whether the product is x weight, without a bias, in place of x weightᵀ + bias
//     PAIRED      whether a warp has the same 32 columns of both halves of the result, side by side
//     TILE_M      rows of a tile
//     TILE_N      its columns
//     TILE_K      inner columns of a step
//     WARP_M      rows of a warp's part
//     STAGES      steps in shared memory; 2 without ASYNC_COPIES
//     BLOCKS      that a multiprocessor's registers must hold at once
#pragma once
#include "common/multiplier.cuh"

constexpr int WARP_N = 64, FRAGMENTS = WARP_M / 16;  // of a warp's part
constexpr int WARPS_ACROSS = TILE_N / WARP_N, WARPS = TILE_M / WARP_M * WARPS_ACROSS, THREADS = 32 * WARPS;
constexpr int HALVES = 1 + PAIRED;
constexpr int WEIGHT_ROWS = BACKWARD ? TILE_K : TILE_N / HALVES, WEIGHT_COLUMNS = BACKWARD ? TILE_N : TILE_K;
constexpr int SLICES = TILE_K / DEPTH, LINE = 128 / sizeof(T);
static_assert(SLICES % 2 == 0 && (ASYNC_COPIES || STAGES == 2) && !(BACKWARD && PAIRED));

using Matrix = GlobalMatrix<true>;
using Sums = float[FRAGMENTS][WARP_N / 2];
using Patch = SharedMatrix<16, WARP_N>;

struct Stage {
    SharedMatrix<TILE_M, TILE_K> x;
    SharedMatrix<WEIGHT_ROWS, WEIGHT_COLUMNS> weight[HALVES];
};

union Memory {
    Stage stages[STAGES];
    Patch patches[WARPS];
};

struct Product {
    const T* x;
    const T* weight;
    const T* bias;
    int rows;
    int columns;
    int inner;
};

// Where a block's tile starts. Blocks go down a band of tiles before they move across, so that those
// that run together share both operands in a small L2.
DEVICE int2 tile_corner(const Product& p, u32 block) {
    constexpr u32 BAND = 1024 / TILE_M;
    u32 down = ceil_div(p.rows, TILE_M), in_band = BAND * ceil_div(p.columns, TILE_N);
    u32 first = block / in_band * BAND, height = min(BAND, down - first), place = block % in_band;
    return {int(place / height * TILE_N), int((first + place % height) * TILE_M)};
}

// Where this warp's part starts in the tile.
DEVICE int warp_row(u32 thread = threadIdx.x) { return thread / 32 / WARPS_ACROSS * WARP_M; }
DEVICE int warp_column(u32 thread = threadIdx.x) { return thread / 32 % WARPS_ACROSS * WARP_N; }

DEVICE void start_from_bias(Sums& sums, const Product& p, int first_column) {
    UNROLL
    for (int n = 0; n < WARP_N / 8; n++) {
        constexpr int WIDE = WARP_N / HALVES;
        int column = first_column / HALVES + 8 * n % WIDE + fragment_column(), columns = p.columns / HALVES;
        Vector<T, 2> bias = {};
        if (!BACKWARD && p.bias && column < columns) bias = load<2>(p.bias + 8 * n / WIDE * columns + column);
        UNROLL
        for (int i = 0; i < 4 * FRAGMENTS; i++) sums[i / 4][4 * n + i % 4] = bias[i % 2];
    }
}

// A warp's operands for DEPTH inner columns.
struct Slice {
    Left lefts[FRAGMENTS];
    Right rights[WARP_N / 16];

    DEVICE void load(const Stage& stage, int k) {
        UNROLL
        for (int i = 0; i < WARP_N / 16; i++) {
            constexpr int WIDE = WARP_N / HALVES;
            const auto& weight = stage.weight[16 * i / WIDE];
            int column = warp_column() / HALVES + 16 * i % WIDE;
            if (int row = warp_row() + 16 * i; i < FRAGMENTS)
                lefts[i] = BACKWARD ? Left::load_as_fragment(stage.x, row, k) : Left::load(stage.x, row, k);
            rights[i] = BACKWARD ? Right::load(weight, k, column) : Right::load_transposed(weight, column, k);
        }
    }

    DEVICE void add_to(Sums& sums) const {
        add_product<DEPTH, WARP_N>(
            sums, [&](int f, int) { return lefts[f]; }, [&](int, int column) { return rights[column / 16]; });
    }
};

// Each slice is loaded while the one before it multiplies, across the barriers too. This leaves the shared
// memory free.
DEVICE void multiply_tile(Sums& sums, Memory& memory, const Product& p, int2 corner) {
    Matrix x{p.x, p.inner, p.rows, p.inner};
    auto weight = [&](int half) {
        int rows = p.columns / HALVES;
        return BACKWARD ? Matrix{p.weight, p.columns, p.inner, p.columns}
                        : Matrix{p.weight + i64(half * rows) * p.inner, p.inner, rows, p.inner};
    };
    Copy<TILE_M, TILE_K, THREADS, true> x_copy;
    Copy<WEIGHT_ROWS, WEIGHT_COLUMNS, THREADS, true> weight_copies[HALVES];

    auto start = [&](Stage& stage, int k) {
        x_copy.start(stage.x, x, corner.y, k);
        UNROLL
        for (int h = 0; h < HALVES; h++)
            weight_copies[h].start(stage.weight[h], weight(h), BACKWARD ? k : corner.x / HALVES,
                                   BACKWARD ? corner.x : k);
    };
    auto finish = [&](Stage& stage) {
        x_copy.finish(stage.x);
        UNROLL
        for (int h = 0; h < HALVES; h++) weight_copies[h].finish(stage.weight[h]);
        end_copy_group();
    };

    UNROLL
    for (int i = 0; i < STAGES - 1; i++) {
        start(memory.stages[i], i * TILE_K);
        finish(memory.stages[i]);
    }
    auto await_stage = [] {
        await_copy_groups<STAGES - 2>();
        __syncthreads();
    };

    Slice slices[2];
    int reading = 0, writing = STAGES - 1;
    await_stage();
    slices[0].load(memory.stages[0], 0);
    for (int first = 0; first < p.inner; first += TILE_K) {
        UNROLL
        for (int i = 0; i < SLICES; i++) {
            if (i == SLICES - 1) {
                finish(memory.stages[writing]);
                await_stage();
                writing = reading;
                reading = reading + 1 == STAGES ? 0 : reading + 1;
            }
            slices[(i + 1) % 2].load(memory.stages[reading], (i + 1) % SLICES * DEPTH);
            if (i == 0) start(memory.stages[writing], first + (STAGES - 1) * TILE_K);  // zeros, past the end
            slices[i % 2].add_to(sums);
        }
    }
    await_copies();
    __syncthreads();
}

// Calls `epilogue(sums, corner, patch)` for each warp's part, and before the product `prepare(corner)`.
template <class Prepare, class Finish>
DEVICE void run_tile(const Product& p, Prepare prepare, Finish epilogue) {
    await_previous_kernel();
    Memory& memory = dynamic_memory<Memory>();
    // Worked out at each use, since registers are short in the loop.
    auto of_warp = [&] {
        u32 thread = opaque(threadIdx.x);
        int2 tile = tile_corner(p, opaque(blockIdx.x));
        return int2{tile.x + warp_column(thread), tile.y + warp_row(thread)};
    };
    int2 corner = of_warp();
    prepare(corner);

    Sums sums;
    start_from_bias(sums, p, corner.x);
    multiply_tile(sums, memory, p, tile_corner(p, blockIdx.x));
    epilogue(sums, of_warp(), memory.patches[threadIdx.x / 32]);
}

// Asks for a warp's part of a matrix that its epilogue will read.
DEVICE void prefetch_part(const Matrix& matrix, int2 corner) {
    if (corner.x >= matrix.columns) return;
    for (int row = corner.y + lane_id(); row < min(corner.y + WARP_M, matrix.rows); row += 32) {
        UNROLL
        for (int c = 0; c < WARP_N; c += LINE)
            prefetch_to_l2(matrix.at(row, min(corner.x + c, matrix.columns - 1)));
    }
}

// A warp's results as pieces of rows, in the storage type. A lane takes one piece of every DOWN-th row, and
// if they are PAIRED one of each half.
struct Pieces {
    static constexpr int ACROSS = WARP_N / HALVES / PIECE, DOWN = 32 / ACROSS, COUNT = WARP_M / DOWN;

    Rounded<WARP_N> rounded[FRAGMENTS];
    int2 corner;

    // Rounded first, as a product of its own would be, which frees the registers for the epilogue's loads.
    DEVICE Pieces(const Sums& sums, int2 corner) : corner(corner) {
        UNROLL
        for (int f = 0; f < FRAGMENTS; f++) rounded[f].set(sums[f]);
    }

    DEVICE int row(int i) const { return corner.y + i * DOWN + lane_id() / ACROSS; }
    DEVICE int column() const { return corner.x / HALVES + lane_id() % ACROSS * PIECE; }
    DEVICE bool inside(const Product& p, int i) const {
        return row(i) < p.rows && column() < p.columns / HALVES;
    }

    // Calls `visit(i, halves)` for each of this lane's rows.
    template <class Visit> DEVICE void for_each(Patch& patch, Visit visit) const {
        UNROLL
        for (int f = 0; f < FRAGMENTS; f++) {
            rounded[f].store(patch, 0);
            __syncwarp();
            UNROLL
            for (int j = 0; j < 16 / DOWN; j++) {
                Piece halves[HALVES];
                UNROLL
                for (int h = 0; h < HALVES; h++)
                    halves[h] = load_piece(patch.at(0, h * WARP_N / HALVES, j * DOWN + lane_id() / ACROSS,
                                                    lane_id() % ACROSS * PIECE));
                visit(f * 16 / DOWN + j, halves);
            }
            __syncwarp();
        }
    }
};
