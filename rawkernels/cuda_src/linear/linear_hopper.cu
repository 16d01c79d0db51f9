// A matrix product with the activation or the residual in its epilogue, on wgmma and TMA.
//
//                 out                                     second input     second output
//     forward     value(x weightᵀ + bias)                                  the preactivation
//     BACKWARD    (x weight) * slope, and column sums     preactivation    its value
//     ADD         dropout(either product) + addend        addend
//
// The inner dimension is short, so the epilogue is a large share of a tile. Two consumers therefore
// take whole tiles in turn: one multiplies while the other activates and stores.
//
// Roles, in a resident block of a cluster of two. The blocks take tiles one above the other, and each
// loads half of the weights for both, since L2 could not feed them separately.
//     consumers      warpgroups 0 and 1, TILE_M x TILE_N each; in the epilogue each warp works alone
//     producer       one thread of warpgroup 2, which loads x and the weights
// Barriers
//     ring           STAGES of 64 inner columns; a stage is empty once both blocks have read it
//     named 1 + c    consumer c's turn at the tensor cores
//     arrived        for each warp, its two incoming subtiles of the second input
//
// Constants
//     ELEMENT          the type of all matrices
//     BACKWARD         whether the product is x weight, without a bias
//     ADD              whether there is an addend
//     DROPOUT          whether the product is dropped before that
//     SECOND_OUTPUT    whether it is stored
//     TILE_M           rows of a tile
//     TILE_N           columns of a tile
//     STAGES           of the ring
#include "linear/activation.cuh"
#include "common/dropout.cuh"
#include "common/wgmma.cuh"

constexpr int TILE_K = 64, HALVES = TILE_M / 64, PANELS = TILE_N / 64;
constexpr int SUBTILES = HALVES * PANELS;      // of 16 x 64 values, in a warp's share of a tile
constexpr int WARPS = 8;                       // of the consumers
constexpr int PIECE = SUBTILES > 4 ? 32 : 64;  // columns of a subtile that the spare registers can work on
constexpr bool SLOPES = BACKWARD && ACTIVATION != identity, SECOND_INPUT = SLOPES || ADD;

using Subtile = SharedTile<16, 64>;
using Accumulators = float[HALVES][TILE_N / 2];

struct Subtiles {
    Subtile all[1 + SECOND_OUTPUT + 2 * SECOND_INPUT];

    DEVICE Subtile& out() { return all[0]; }
    DEVICE Subtile& second_output() { return all[SECOND_OUTPUT]; }
    DEVICE Subtile& second_input(u32 number) { return all[1 + SECOND_OUTPUT + number % 2]; }
};

struct Memory {
    SharedTile<TILE_M, TILE_K> x[STAGES];
    SharedTile<BACKWARD ? TILE_K : TILE_N, BACKWARD ? TILE_N : TILE_K> weight[STAGES];
    Subtiles subtiles[WARPS];
    Ring<STAGES> ring;
    Barrier arrived[WARPS][2];
    SchedulingFence scheduling_fence;
};

struct Product {
    TensorMap x;
    TensorMap weight;
    TensorMap second_input;
    TensorMap out;
    TensorMap second_output;
    const T* bias;
    float* partial;  // [four for each row of tiles][columns]
    int rows;
    int columns;
    int inner;
    Dropout dropout;
};

// The tiles of this block, in order. All clusters sweep the smaller operand together, which stays in
// L2, so that the larger one is read from memory once.
struct Schedule {
    u32 across, down, steps;
    bool wide;

    DEVICE Schedule(const Product& p)
        : across(ceil_div(p.columns, TILE_N)),
          down(ceil_div(p.rows, 2 * TILE_M)),
          steps(ceil_div(p.inner, TILE_K)),
          wide(p.columns > p.rows) {}

    DEVICE u32 pair(int i) const { return blockIdx.x / 2 + i * (gridDim.x / 2); }
    DEVICE bool has(int i) const { return pair(i) < across * down; }
    DEVICE int row(int i) const {
        return ((wide ? pair(i) % down : pair(i) / across) * 2 + blockIdx.x % 2) * TILE_M;
    }
    DEVICE int column(int i) const { return (wide ? pair(i) / down : pair(i) % across) * TILE_N; }
};

DEVICE void produce(Memory& m, const Product& p) {
    Schedule tiles(p);
    PipelineState<STAGES> stage;
    int half = blockIdx.x % 2;
    for (int i = 0; tiles.has(i); i++) {
        int row = tiles.row(i), column = tiles.column(i);
        for (int k = 0; k < p.inner; k += TILE_K, stage.advance()) {
            Barrier& done = m.ring.acquire(stage, sizeof(m.x[0]) + sizeof(m.weight[0]));
            auto& weight = m.weight[stage.index].panels;
            load_box(&m.x[stage.index], p.x, done, k, row);
            if constexpr (BACKWARD) {
                UNROLL
                for (int n = 0; n < PANELS; n++)
                    load_box_for_pair(weight[n][half * TILE_K / 2], p.weight, done, column + 64 * n,
                                      k + half * TILE_K / 2);
            } else {
                load_box_for_pair(weight[0][half * TILE_N / 2], p.weight, done, k,
                                  column + half * TILE_N / 2);
            }
        }
    }
}

// With few rows the weights' way from memory is most of the time, and it can start before the previous
// kernel ends: whatever that one writes, L2 stays current. Each lane asks for one step of the first tile.
DEVICE void prefetch_weights(const Product& p) {
    int k = lane_id() * TILE_K, column = Schedule(p).column(0) + blockIdx.x % 2 * TILE_N / 2;
    if (!BACKWARD && p.rows <= 2 * TILE_M && k < p.inner) prefetch_box(p.weight, k, column);
}

// Starting from the bias takes its loads out of the epilogue, to where the consumer waits anyway.
DEVICE void start_from_bias(Accumulators& sums, const Product& p, int first_column) {
    UNROLL
    for (int n = 0; n < TILE_N / 8; n++) {
        int column = first_column + 8 * n + fragment_column();
        float2 bias =
            unpack<T>(p.bias && column < p.columns ? *reinterpret_cast<const u32*>(p.bias + column) : 0);
        UNROLL
        for (int h = 0; h < HALVES; h++) {
            UNROLL
            for (int i = 0; i < 4; i++) sums[h][4 * n + i] = i % 2 ? bias.y : bias.x;
        }
    }
}

// Calls `pass_turn` once the last products are queued.
template <class Pass>
DEVICE void multiply(Accumulators& sums, Memory& m, PipelineState<STAGES>& stage, int steps, Pass pass_turn) {
    auto release = [&](u32 index) {
        if (lane_id() < 2) m.ring.empty[index].arrive_at(lane_id());
    };
    u32 previous;
    __builtin_assume(steps > 0);
    UNROLL
    for (int h = 0; h < HALVES; h++) fence_operand(sums[h]);
    for (int step = 0; step < steps; step++, stage.advance()) {
        m.ring.wait(stage);
        begin_products();
        UNROLL
        for (int k = 0; k < TILE_K; k += 16) {
            UNROLL
            for (int h = 0; h < HALVES; h++) {
                u64 x = m.x[stage.index].descriptor(64 * h, k);
                if constexpr (BACKWARD)
                    wgmma<N_CONTIGUOUS>(sums[h], x, m.weight[stage.index].descriptor(k, 0), step || k);
                else
                    wgmma<K_CONTIGUOUS>(sums[h], x, m.weight[stage.index].descriptor(0, k), true);
            }
        }
        commit_products();
        await_products<1>();
        if (step) release(previous);
        previous = stage.index;
    }
    pass_turn();
    await_products<0>();
    UNROLL
    for (int h = 0; h < HALVES; h++) fence_operand(sums[h]);
    release(previous);
}

// One warp's way from accumulators to global memory, a subtile at a time. One lane issues the copies.
struct Epilogue {
    const Product& p;
    Subtiles& subtiles;
    Barrier (&arrived)[2];
    SchedulingFence& scheduling_fence;
    DropoutBits bits;
    int row, column;
    u32 count = 0;  // subtiles so far, over all tiles

    DEVICE int subtile_row(int i) const { return row + i % HALVES * 64; }
    DEVICE int subtile_column(int i) const { return column + i / HALVES * 64; }

    // Fetches two subtiles ahead. Asking for the whole tile at once holds up the product's loads.
    DEVICE void prepare(int tile_row, int tile_column) {
        row = tile_row + warp_id() % 4 * 16;
        column = tile_column;
        if (SECOND_INPUT && elect_one()) {
            UNROLL
            for (int i = 0; i < min(SUBTILES, 2); i++) fetch(i, count + i);
        }
    }

    // A rolled loop, in which each subtile moves to the first one's registers. Unrolled, the compiler
    // would work far ahead of the stores and spill.
    DEVICE void run(Accumulators& sums) {
        float column_sums[2] = {};
#pragma unroll 1
        for (int i = 0; i < SUBTILES; i++, count++) {
            // The four lanes that share two rows draw one word each: for either row, of either half subtile.
            u32 drawn = DROPOUT ? bits.keep_word(subtile_row(i) + fragment_row() + lane_id() % 2 * 8,
                                                 subtile_column(i) / 32 + lane_id() % 4 / 2)
                                : 0;
            if (SECOND_INPUT) arrived[count % 2].wait(count / 2 % 2);
            UNROLL
            for (int first = 0; first < 64; first += PIECE) {
                u32 out[PIECE / 4], second[PIECE / 4];
                if (SECOND_INPUT) {
                    UNROLL
                    for (int n = 0; n < PIECE; n += 16)
                        load_matrices(second + n / 4,
                                      subtiles.second_input(count).fragment_address(0, first + n));
                }
                if (DROPOUT) {
                    UNROLL
                    for (int n = first; n < first + PIECE; n += 32) drop(sums[0] + n / 2, drawn, n / 32);
                }
                finish_piece(sums[0] + first / 2, out, second, column_sums + first / 32);
                if (first == 0) {
                    fence_operand(out);
                    scheduling_fence.pass();
                    await_stores<0>();
                    __syncwarp();
                }
                UNROLL
                for (int n = 0; n < PIECE; n += 16) {
                    store_matrices(subtiles.out().fragment_address(0, first + n), out + n / 4);
                    if (SECOND_OUTPUT)
                        store_matrices(subtiles.second_output().fragment_address(0, first + n),
                                       second + n / 4);
                }
            }
            fence_async();
            __syncwarp();
            if (elect_one()) {
                store_box(p.out, &subtiles.out(), subtile_column(i), subtile_row(i));
                if (SECOND_OUTPUT)
                    store_box(p.second_output, &subtiles.second_output(), subtile_column(i), subtile_row(i));
                commit_stores();
                if (SECOND_INPUT && i + 2 < SUBTILES) fetch(i + 2, count + 2);
            }
            if (SLOPES && i % HALVES == HALVES - 1) flush_column_sums(column_sums, subtile_column(i));

            // Registers cannot be indexed by `i`, for which the compiler would trade an equal `next`.
            UNROLL
            for (int next = 1; next < SUBTILES; next++)
                if (opaque(next) == i + 1) {
                    __syncwarp();  // keeps this a branch, where selects would move every subtile every time
                    UNROLL
                    for (int j = 0; j < 32; j++) sums[0][j] = sums[next % HALVES][next / HALVES * 32 + j];
                }
        }
    }

private:
    DEVICE void drop(float* x, u32 drawn, int half) const {
        u32 keep[2];
        UNROLL
        for (int r = 0; r < 2; r++)
            keep[r] = __shfl_sync(ALL_LANES, drawn, 2 * half + r, 4) >> fragment_column();
        UNROLL
        for (int j = 0; j < 16; j++) x[j] = bits.apply(x[j], keep[row_half(j)], column_offset(j));
    }

    // `second` brings the second input, if there is one, and leaves with the second output.
    static DEVICE void finish_piece(const float* x, u32* out, u32* second, float* column_sums) {
        float columns[8];
        UNROLL
        for (int j = 0; j < PIECE / 4; j++) {
            float2 d = {x[2 * j], x[2 * j + 1]};
            // Forward activates the values as they are stored, so that backward sees the same ones.
            u32 stored = SECOND_INPUT ? second[j] : pack<T>(d.x, d.y);
            float2 operand = unpack<T>(stored);
            Activated a = activate(operand.x), b = activate(operand.y);
            u32 values = ACTIVATION == identity ? stored : pack<T>(a.value, b.value);
            out[j] = ADD ? pack<T>(d.x + operand.x, d.y + operand.y) : values;
            second[j] = SLOPES ? values : stored;
            if (SLOPES) {
                d.x *= a.slope;
                d.y *= b.slope;
                out[j] = pack<T>(d.x, d.y);
                float* sum = columns + j % 8 / 2 * 2;
                sum[0] = j % 2 ? sum[0] + d.x : d.x;
                sum[1] = j % 2 ? sum[1] + d.y : d.y;
                if (j % 8 == 7) column_sums[j / 8] += sum_over_rows(columns);
            }
        }
    }

    DEVICE void fetch(int i, u32 number) {
        arrived[number % 2].expect(sizeof(Subtile));
        load_box(&subtiles.second_input(number), p.second_input, arrived[number % 2], subtile_column(i),
                 subtile_row(i));
    }

    DEVICE void flush_column_sums(float (&sums)[2], int first) const {
        float* partial = p.partial + i64(row / TILE_M * 4 + warp_id() % 4) * p.columns;
        UNROLL
        for (int group = 0; group < 2; group++) {
            if (int at = first + 32 * group + summed_column(); at < p.columns) partial[at] = sums[group];
            sums[group] = 0;
        }
    }
};

DEVICE void consume(Memory& m, const Product& p) {
    int warp = warp_id(), consumer = warp / 4;
    Schedule tiles(p);
    Epilogue epilogue{p, m.subtiles[warp], m.arrived[warp], m.scheduling_fence, DropoutBits(p.dropout)};
    PipelineState<STAGES> stage;
    stage.skip(consumer * tiles.steps);
    for (int i = consumer; tiles.has(i); i += 2, stage.skip(tiles.steps)) {
        Accumulators sums;
        if (!BACKWARD) start_from_bias(sums, p, tiles.column(i));
        epilogue.prepare(tiles.row(i), tiles.column(i));
        if (i) sync_named(1 + consumer, 256);
        multiply(sums, m, stage, tiles.steps, [&] {
            if (tiles.has(i + 1)) arrive_named(2 - consumer, 256);
        });
        epilogue.run(sums);
    }
    await_stores<0>();
}

KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(32 * WARPS + 128, 1)
    linear_hopper(const __grid_constant__ Product p) {
    Memory& m = shared_memory<Memory>();
    if (threadIdx.x == 0) {
        prefetch_map(p.x);
        prefetch_map(p.weight);
        prefetch_map(p.out);
        if (SECOND_OUTPUT) prefetch_map(p.second_output);
        if (SECOND_INPUT) prefetch_map(p.second_input);
        m.ring.init(2 * 4);
        for (auto& pair : m.arrived) {
            pair[0].init(1);
            pair[1].init(1);
        }
        m.scheduling_fence.init();
        publish_barriers();
    }
    if (warp_id() == WARPS) prefetch_weights(p);
    sync_cluster();
    await_previous_kernel();
    if (warp_id() >= WARPS) {
        shrink_registers<24>();
        if (warp_id() == WARPS && elect_one()) produce(m, p);
        sync_cluster();  // a block must outlive its partner's last signal to it
    } else {
        grow_registers<240>();
        consume(m, p);
        sync_cluster();
    }
}
