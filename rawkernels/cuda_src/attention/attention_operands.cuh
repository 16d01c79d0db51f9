// How the attention kernels without wgmma bring their operands to a multiplier.
//
// An `Operands<N>` has N resident matrices, of which it takes a tile's rows, and two streamed ones, of
// which it takes a step's rows. All the block's threads call:
//     start_tile(row, step), await_tile()   for a tile and its first step
//     start_step(step), await_step()        for the next step, around the work on this one
//     scores(s, i)                          s = resident[i] streamed[i]ᵀ
//     accumulate(out, p, i)                 out += p streamed[i], for WIDTH columns from first_column() on
// The last two may take only a part of the step, from the streamed row `first` on.
//
// Constants
//     FRAGMENTS  of 16 rows in each warp. They share every operand that the warp reads from shared memory.
//     HELD       whether the resident matrices are read into registers once, in place of at every step
//     BLOCKS     that a multiprocessor's registers must hold at once
#pragma once
#include "attention/attention_softmax.cuh"
#include "common/multiplier.cuh"

constexpr int THREADS = 32 * WARPS / FRAGMENTS;
constexpr int STAGES = ASYNC_COPIES ? 2 : 1;  // of streamed operands; otherwise registers are the second
constexpr int USED_WIDTH = HEAD < WIDTH ? HEAD : WIDTH;

using HeadMatrix = GlobalMatrix<HEAD % PIECE == 0>;  // one head of one sequence
template <int HEIGHT> using HeadCopy = Copy<HEIGHT, WIDTH, THREADS, HEAD % PIECE == 0>;
using TileOperand = SharedMatrix<ROWS, WIDTH>;
using StepOperand = SharedMatrix<STEP, WIDTH>;
using Weights = Rounded<STEP>;

DEVICE HeadMatrix head_of(const T* matrix, const Tile& tile, int stride) {
    return {matrix + i64(tile.start) * stride + tile.head * HEAD, stride, tile.length, HEAD};
}

DEVICE HeadMatrix third_of(const T* qkv, const Tile& tile, Third third) {
    const T* start = qkv + tile.third_start(third) + i64(tile.start) * tile.qkv_stride();
    return {start + tile.third_head(third) * HEAD, tile.qkv_stride(), tile.length, HEAD};
}

// A head wider than WIDTH is split over blockIdx.y, and each part computes the scores for itself.
DEVICE int first_column() { return HEAD > WIDTH ? blockIdx.y * WIDTH : 0; }

// Where one of this warp's fragments starts in a tile, and the tile as that fragment sees it.
DEVICE int fragment_start(int f) { return 16 * (threadIdx.x / 32 * FRAGMENTS + f); }

DEVICE Tile fragment_of(Tile tile, int f) {
    tile.warp = fragment_start(f) / 16;
    return tile;
}

// Whether this warp has to multiply. With a wide head all do, since they load and wait together.
// The vote tells the compiler that the lanes agree, so that it does not guard every shuffle.
DEVICE bool has_work(const Tile& tile) {
    return HEAD > WIDTH || __any_sync(ALL_LANES, tile.first_row() + fragment_start(0) < tile.length);
}

// The same for one step, which may lie outside the window of all the warp's rows.
DEVICE bool has_work(const Tile& tile, int step) {
    if (!WINDOWED || HEAD > WIDTH) return has_work(tile);
    int ahead = step * STEP - (tile.first_row() + fragment_start(0));
    return has_work(tile) && __any_sync(ALL_LANES, ahead > -WINDOW - STEP && ahead < WINDOW + 16 * FRAGMENTS);
}

DEVICE float add_dot(float sum, const Piece& x, const Piece& y) {
    UNROLL
    for (int i = 0; i < PIECE; i++) sum = fmaf(x[i], y[i], sum);
    return sum;
}

// This lane's share of the product of two rows, which four lanes have together.
DEVICE float share_of_dot(const HeadMatrix& a, const HeadMatrix& b, int row) {
    float sum = 0;
#pragma unroll 4
    for (int first = 0; first < HEAD; first += 4 * PIECE) {
        int column = first + lane_id() % 4 * PIECE;
        sum = add_dot(sum, a.piece(row, column), b.piece(row, column));
    }
    return sum;
}

template <int COUNT>
DEVICE void add_weighted(Accumulator (&out)[FRAGMENTS], const Rounded<COUNT> (&p)[FRAGMENTS],
                         const StepOperand& other, int first) {
    add_product<COUNT, USED_WIDTH>(
        out, [&](int f, int k) { return Left::take(p[f].words, k); },
        [&](int k, int column) { return Right::load(other, first + k, column); });
}

// For a head that fits the accumulators. The next step loads while this one multiplies.
template <int N> struct WholeOperands {
    struct Memory {
        TileOperand resident[N];
        StepOperand streamed[STAGES][2];
    };

    Memory& memory;
    HeadMatrix resident[N], streamed[2];
    int stage = 0;
    HeadCopy<STEP> copies[2];
    Left held[N][FRAGMENTS][ceil_div(USED_WIDTH, DEPTH)];

    DEVICE void start_tile(int first_row, int step) {
        start_step(step);
        UNROLL
        for (int i = 0; i < N; i++) {
            HeadCopy<ROWS> copy;
            copy.start(memory.resident[i], resident[i], first_row);
            copy.finish(memory.resident[i]);
        }
    }

    DEVICE void await_tile() {
        finish_step();
        if constexpr (HELD) {
            UNROLL
            for (int i = 0; i < N * FRAGMENTS; i++) {
                int matrix = i / FRAGMENTS, f = i % FRAGMENTS;
                UNROLL
                for (int k = 0; k < USED_WIDTH; k += DEPTH)
                    held[matrix][f][k / DEPTH] = Left::load(memory.resident[matrix], fragment_start(f), k);
            }
        }
    }

    DEVICE void start_step(int step) {
        UNROLL
        for (int i = 0; i < 2; i++)
            copies[i].start(memory.streamed[next_stage()][i], streamed[i], step * STEP);
    }

    DEVICE void await_step() {
        if (STAGES == 1) __syncthreads();  // all have read the only stage
        finish_step();
    }

    template <int SHARE> DEVICE void scores(float (&s)[FRAGMENTS][SHARE], int i, int first = 0) const {
        auto left = [&](int f, int k) {
            return HELD ? held[i][f][k / DEPTH] : Left::load(memory.resident[i], fragment_start(f), k);
        };
        auto right = [&](int k, int row) {
            return Right::load_transposed(memory.streamed[stage][i], first + row, k);
        };
        set_product<USED_WIDTH, 2 * SHARE>(s, left, right);
    }

    template <int COUNT>
    DEVICE void accumulate(Accumulator (&out)[FRAGMENTS], const Rounded<COUNT> (&p)[FRAGMENTS], int i,
                           int first = 0) const {
        add_weighted(out, p, memory.streamed[stage][i], first);
    }

    // This thread's piece of a streamed matrix in the step that has been started. See `Copy::own_piece`.
    DEVICE Piece coming_piece(int i, int pass) const {
        return copies[i].own_piece(memory.streamed[next_stage()][i], pass);
    }

private:
    DEVICE int next_stage() const { return STAGES == 1 ? 0 : stage ^ 1; }

    DEVICE void finish_step() {
        stage = next_stage();
        UNROLL
        for (int i = 0; i < 2; i++) copies[i].finish(memory.streamed[stage][i]);
        await_copies();
        __syncthreads();
    }
};

// For a wider head. Each product loads what it needs, WIDTH columns at a time.
template <int N> struct WideOperands {
    struct Memory {
        TileOperand resident;
        StepOperand streamed;
    };

    Memory& memory;
    HeadMatrix resident[N], streamed[2];
    int first_row, step, next_step;

    DEVICE void start_tile(int row, int first_step) {
        first_row = row;
        start_step(first_step);
    }

    DEVICE void await_tile() { await_step(); }
    DEVICE void start_step(int coming) { next_step = coming; }

    DEVICE void await_step() {
        step = next_step;
        await_loads();  // those of the caller
    }

    template <int SHARE> DEVICE void scores(float (&s)[FRAGMENTS][SHARE], int i, int first = 0) const {
        auto left = [&](int f, int k) { return Left::load(memory.resident, fragment_start(f), k); };
        auto right = [&](int k, int row) { return Right::load_transposed(memory.streamed, first + row, k); };
        UNROLL
        for (int j = 0; j < FRAGMENTS * SHARE; j++) s[j / SHARE][j % SHARE] = 0;
#pragma unroll 1
        for (int column = 0; column < HEAD; column += WIDTH) {
            __syncthreads();
            load(memory.resident, resident[i], first_row, column);
            load(memory.streamed, streamed[i], step * STEP, column);
            await_loads();
            add_product<WIDTH, 2 * SHARE>(s, left, right);
        }
    }

    template <int COUNT>
    DEVICE void accumulate(Accumulator (&out)[FRAGMENTS], const Rounded<COUNT> (&p)[FRAGMENTS], int i,
                           int first = 0) const {
        __syncthreads();
        load(memory.streamed, streamed[i], step * STEP, first_column());
        await_loads();
        add_weighted(out, p, memory.streamed, first);
    }

private:
    template <int HEIGHT>
    static DEVICE void load(SharedMatrix<HEIGHT, WIDTH>& to, const HeadMatrix& from, int row, int column) {
        HeadCopy<HEIGHT> copy;
        copy.start(to, from, row, column);
        copy.finish(to);
    }

    static DEVICE void await_loads() {
        await_copies();
        __syncthreads();
    }
};

#if HEAD > WIDTH
template <int N> using Operands = WideOperands<N>;
#else
template <int N> using Operands = WholeOperands<N>;
#endif
