// A matrix product with the activation in its epilogue, on mma.sync: for all that wgmma does not serve.
//
//     forward     preactivation = x weightᵀ + bias;  out = value(preactivation)
//     BACKWARD    out = (x weight) * slope(preactivation), and its column sums;
//                 rebuilt = value(preactivation)
//
// Each warp takes WARP_M x 64 of a block's tile. Its results pass through shared memory, so that the
// epilogue reads and writes whole lines.
//
// Constants
//     ELEMENT        the type of all arrays but `partial`
//     BACKWARD       see above
//     SECOND_OUTPUT  whether forward stores preactivation, or backward rebuilt
//     TILE_M         rows of a tile
//     TILE_N         its columns
//     TILE_K         inner columns of a step
//     WARP_M         rows of a warp's part
//     STAGES         steps in shared memory; 2 without ASYNC_COPIES
//     BLOCKS         that a multiprocessor's registers must hold at once
#include "common/multiplier.cuh"
#include "linear/activation.cuh"

constexpr int WARP_N = 64, FRAGMENTS = WARP_M / 16;  // of a warp's part
constexpr int WARPS_ACROSS = TILE_N / WARP_N, WARPS = TILE_M / WARP_M * WARPS_ACROSS, THREADS = 32 * WARPS;
constexpr int WEIGHT_ROWS = BACKWARD ? TILE_K : TILE_N, WEIGHT_COLUMNS = BACKWARD ? TILE_N : TILE_K;
constexpr int SLICES = TILE_K / DEPTH, LINE = 128 / sizeof(T);
static_assert(SLICES % 2 == 0 && (ASYNC_COPIES || STAGES == 2));

using Matrix = GlobalMatrix<true>;
using Sums = float[FRAGMENTS][WARP_N / 2];
using Patch = SharedMatrix<16, WARP_N>;

struct Stage {
    SharedMatrix<TILE_M, TILE_K> x;
    SharedMatrix<WEIGHT_ROWS, WEIGHT_COLUMNS> weight;
};

union Memory {
    Stage stages[STAGES];
    Patch patches[WARPS];
};

struct Product {
    const T* x;
    const T* weight;
    const T* bias;
    T* preactivation;
    T* rebuilt;
    T* out;
    float* partial;  // [one for each WARP_M rows][columns]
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
DEVICE int warp_row() { return threadIdx.x / 32 / WARPS_ACROSS * WARP_M; }
DEVICE int warp_column() { return threadIdx.x / 32 % WARPS_ACROSS * WARP_N; }

DEVICE void start_from_bias(Sums& sums, const Product& p, int first_column) {
    UNROLL
    for (int n = 0; n < WARP_N / 8; n++) {
        int column = first_column + 8 * n + fragment_column();
        bool wanted = !BACKWARD && p.bias && column < p.columns;
        Vector<T, 2> bias = {};
        if (wanted) bias = load<2>(p.bias + column);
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
            int column = warp_column() + 16 * i;
            if (int row = warp_row() + 16 * i; i < FRAGMENTS)
                lefts[i] = BACKWARD ? Left::load_as_fragment(stage.x, row, k) : Left::load(stage.x, row, k);
            rights[i] = BACKWARD ? Right::load(stage.weight, k, column)
                                 : Right::load_transposed(stage.weight, column, k);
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
    Matrix weight = BACKWARD ? Matrix{p.weight, p.columns, p.inner, p.columns}
                             : Matrix{p.weight, p.inner, p.columns, p.inner};
    Copy<TILE_M, TILE_K, THREADS, true> x_copy;
    Copy<WEIGHT_ROWS, WEIGHT_COLUMNS, THREADS, true> weight_copy;

    auto start = [&](Stage& stage, int k) {
        x_copy.start(stage.x, x, corner.y, k);
        weight_copy.start(stage.weight, weight, BACKWARD ? k : corner.x, BACKWARD ? corner.x : k);
    };
    auto finish = [&](Stage& stage) {
        x_copy.finish(stage.x);
        weight_copy.finish(stage.weight);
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

// One warp's way from its sums to global memory. A lane takes a piece of every fourth row.
struct Epilogue {
    static constexpr int ACROSS = WARP_N / PIECE, DOWN = 32 / ACROSS;

    const Product& p;
    int first_row, first_column;
    float column_sums[PIECE] = {};

    DEVICE void run(const Sums& sums, Patch& patch) {
        // Rounded first, as a product of its own would be, which frees the registers for all the loads.
        Rounded<WARP_N> rounded[FRAGMENTS];
        Piece preactivations[WARP_M / DOWN];
        UNROLL
        for (int f = 0; f < FRAGMENTS; f++) rounded[f].set(sums[f]);
        if (BACKWARD) {
            Matrix stored{p.preactivation, p.columns, p.rows, p.columns};
            UNROLL
            for (int i = 0; i < WARP_M / DOWN; i++) preactivations[i] = stored.piece(row(i), column());
        }

        UNROLL
        for (int f = 0; f < FRAGMENTS; f++) {
            rounded[f].store(patch, 0);
            __syncwarp();
            UNROLL
            for (int j = 0; j < 16 / DOWN; j++) {
                int i = f * 16 / DOWN + j;
                Piece product =
                    load_piece(patch.at(0, 0, j * DOWN + lane_id() / ACROSS, lane_id() % ACROSS * PIECE));
                finish_piece(product, BACKWARD ? preactivations[i] : product, row(i));
            }
            __syncwarp();
        }
        if (BACKWARD) store_column_sums();
    }

private:
    DEVICE int row(int i) const { return first_row + i * DOWN + lane_id() / ACROSS; }
    DEVICE int column() const { return first_column + lane_id() % ACROSS * PIECE; }

    DEVICE void finish_piece(const Piece& product, const Piece& preactivation, int row) {
        float values[PIECE], gradients[PIECE];
        UNROLL
        for (int i = 0; i < PIECE; i++) {
            Activated a = activate(preactivation[i]);
            values[i] = a.value;
            gradients[i] = product[i] * a.slope;
            column_sums[i] += gradients[i];
        }
        Piece value, gradient;
        value.set(values);
        gradient.set(gradients);
        i64 at = i64(row) * p.columns + column();
        bool inside = row < p.rows && column() < p.columns;
        store_piece_if(inside, p.out + at, BACKWARD ? gradient : value);
        if (SECOND_OUTPUT)
            store_piece_if(inside, (BACKWARD ? p.rebuilt : p.preactivation) + at, BACKWARD ? value : product);
    }

    DEVICE void store_column_sums() {
        UNROLL
        for (int i = 0; i < PIECE; i++) {
            UNROLL
            for (int step = ACROSS; step < 32; step *= 2)
                column_sums[i] += __shfl_xor_sync(ALL_LANES, column_sums[i], step);
        }
        if (lane_id() < ACROSS && first_row < p.rows && column() < p.columns)
            store<PIECE>(p.partial + i64(first_row / WARP_M) * p.columns + column(), column_sums);
    }
};

KERNEL __launch_bounds__(THREADS, BLOCKS) linear_mma(const __grid_constant__ Product p) {
    await_previous_kernel();
    Memory& memory = dynamic_memory<Memory>();
    int2 corner = tile_corner(p, blockIdx.x);
    int row = corner.y + warp_row(), column = corner.x + warp_column();
    if (BACKWARD && column < p.columns) {
        for (int r = row + lane_id(); r < min(row + WARP_M, p.rows); r += 32) {
            UNROLL
            for (int c = 0; c < WARP_N; c += LINE)
                prefetch_to_l2(p.preactivation + i64(r) * p.columns + min(column + c, p.columns - 1));
        }
    }

    Sums sums;
    start_from_bias(sums, p, column);
    multiply_tile(sums, memory, p, corner);
    // Worked out again, since registers are short in the loop.
    corner = tile_corner(p, opaque(blockIdx.x));
    Epilogue{p, corner.y + warp_row(), corner.x + warp_column()}.run(sums, memory.patches[threadIdx.x / 32]);
}
