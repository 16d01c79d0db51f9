// The frame of the products on wgmma and TMA, each of which brings its own epilogue.
//
// The inner dimension is short, so the epilogue is a large share of a tile. Two consumers therefore
// take whole tiles in turn: one multiplies while the other finishes and stores.
//
// In FP8 two codes travel as one 16-bit value, so that `inner` counts pairs and tiles keep their bytes.
// Backward's weights come transposed. The sums are scaled, and get their bias, before the epilogue.
//
// Roles, in a resident block of a cluster of two. The blocks take tiles one above the other, and each
// loads half of the weights for both, since L2 could not feed them separately.
//     consumers      warpgroups 0 and 1, TILE_M x TILE_N each; in the epilogue each warp works alone
//     producer       one thread of warpgroup 2, which loads x and the weights
// Barriers
//     ring           STAGES of 64 inner columns; a stage is empty once both blocks have read it
//     named 1 + c    consumer c's turn at the tensor cores
//     arrived        for each warp, the two subtiles that its epilogue may be loading
//
// Constants
//     ELEMENT     the type of all matrices
//     BACKWARD    whether the product is x weight, without a bias, in place of x weightᵀ + bias
//     FP8         whether x and the weights are codes
//     PAIRED      whether a tile has the same columns of both halves of the result, side by side
//     TILE_M      rows of a tile
//     TILE_N      columns of a tile
//     STAGES      of the ring
#pragma once
#include "common/wgmma.cuh"

constexpr int TILE_K = 64, HALVES = TILE_M / 64, PANELS = TILE_N / 64;
constexpr int WARPS = 8;  // of the consumers
constexpr int THREADS = 32 * WARPS + 128;
constexpr bool WEIGHT_BY_COLUMNS = BACKWARD && !FP8;  // [inner][columns]

using Accumulators = float[HALVES][TILE_N / 2];

// `Subtiles` is what one warp's epilogue needs.
template <class Subtiles> struct Memory {
    SharedTile<TILE_M, TILE_K> x[STAGES];
    SharedTile<WEIGHT_BY_COLUMNS ? TILE_K : TILE_N, WEIGHT_BY_COLUMNS ? TILE_N : TILE_K> weight[STAGES];
    Subtiles subtiles[WARPS];
    Ring<STAGES> ring;
    Barrier arrived[WARPS][2];
    SchedulingFence scheduling_fence;
};

struct Product {
    TensorMap x;
    TensorMap weight;
    const T* bias;
    int rows;
    int columns;
    int inner;
    const float* scales[2];  // of x and the weights, in FP8
};

// The result's column that lies `offset` into the tile at `column`.
DEVICE int result_column(const Product& p, int column, int offset) {
    constexpr int HALF = TILE_N / 2;
    return PAIRED ? column / 2 + offset / HALF * (p.columns / 2) + offset % HALF : column + offset;
}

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

template <class Memory> DEVICE void produce(Memory& m, const Product& p) {
    Schedule tiles(p);
    PipelineState<STAGES> stage;
    int half = blockIdx.x % 2;
    for (int i = 0; tiles.has(i); i++) {
        int row = tiles.row(i), column = tiles.column(i);
        // Wide results would push the weights out of L2. The last tile asks for no favour that outlasts it.
        Eviction eviction = !tiles.wide && tiles.has(i + 1) ? EVICT_LAST : EVICT_NORMAL;
        for (int k = 0; k < p.inner; k += TILE_K, stage.advance()) {
            Barrier& done = m.ring.acquire(stage, sizeof(m.x[0]) + sizeof(m.weight[0]));
            auto& weight = m.weight[stage.index].panels;
            load_box(&m.x[stage.index], p.x, done, k, row);
            if constexpr (WEIGHT_BY_COLUMNS) {
                UNROLL
                for (int n = 0; n < PANELS; n++)
                    load_box_for_pair(weight[n][half * TILE_K / 2], p.weight, done, column + 64 * n,
                                      k + half * TILE_K / 2, eviction);
            } else {
                load_box_for_pair(weight[0][half * TILE_N / 2], p.weight, done, k,
                                  result_column(p, column, half * TILE_N / 2), eviction);
            }
        }
    }
}

// With few rows the weights' way from memory is most of the time, and it can start before the previous
// kernel ends: whatever that one writes, L2 stays current. Each lane asks for one step of the first tile.
DEVICE void prefetch_weights(const Product& p) {
    int k = lane_id() * TILE_K, column = result_column(p, Schedule(p).column(0), blockIdx.x % 2 * TILE_N / 2);
    if (!BACKWARD && p.rows <= 2 * TILE_M && k < p.inner) prefetch_box(p.weight, k, column);
}

// Starting from the bias takes its loads out of the epilogue, to where the consumer waits anyway.
DEVICE void start_from_bias(Accumulators& sums, const Product& p, int first_column) {
    UNROLL
    for (int n = 0; n < TILE_N / 8; n++) {
        int column = result_column(p, first_column, 8 * n) + fragment_column();
        float2 bias =
            unpack<T>(p.bias && column < p.columns ? *reinterpret_cast<const u32*>(p.bias + column) : 0);
        UNROLL
        for (int h = 0; h < HALVES; h++) {
            UNROLL
            for (int i = 0; i < 4; i++) sums[h][4 * n + i] = i % 2 ? bias.y : bias.x;
        }
    }
}

// From the sums of codes to the product. Its loads are issued before the tile is multiplied.
struct Rescaling {
    float scales[2];
    u32 biases[TILE_N / 8] = {};

    DEVICE void load(const Product& p, int first_column) {
        scales[0] = *p.scales[0];
        scales[1] = *p.scales[1];
        UNROLL
        for (int n = 0; n < TILE_N / 8; n++) {
            int column = result_column(p, first_column, 8 * n) + fragment_column();
            if (!BACKWARD && p.bias && column < p.columns)
                biases[n] = *reinterpret_cast<const u32*>(p.bias + column);
        }
    }

    DEVICE void apply(Accumulators& sums) const {
        UNROLL
        for (int j = 0; j < TILE_N / 2; j++) {
            float2 bias = unpack<T>(biases[j / 4]);
            UNROLL
            for (int h = 0; h < HALVES; h++)
                sums[h][j] = fmaf(sums[h][j], scales[0] * scales[1], BACKWARD ? 0 : j % 2 ? bias.y : bias.x);
        }
    }
};

// Calls `pass_turn` once the last products are queued.
template <class Memory, class Pass>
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
                if constexpr (FP8)
                    wgmma_fp8<BACKWARD>(sums[h], x, m.weight[stage.index].descriptor(0, k), step || k);
                else if constexpr (BACKWARD)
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

// An epilogue has `prepare(row, column)`, for before its tile is multiplied, and `run(sums)` for after.
template <class Memory, class Epilogue>
DEVICE void consume(Memory& m, const Product& p, int consumer, Epilogue epilogue) {
    Schedule tiles(p);
    PipelineState<STAGES> stage;
    stage.skip(consumer * tiles.steps);
    for (int i = consumer; tiles.has(i); i += 2, stage.skip(tiles.steps)) {
        Accumulators sums;
        Rescaling rescaling;
        if (FP8) rescaling.load(p, tiles.column(i));
        if (!FP8 && !BACKWARD) start_from_bias(sums, p, tiles.column(i));
        epilogue.prepare(tiles.row(i), tiles.column(i));
        if (i) sync_named(1 + consumer, 256);
        multiply(sums, m, stage, tiles.steps, [&] {
            if (tiles.has(i + 1)) arrive_named(2 - consumer, 256);
        });
        if (FP8) rescaling.apply(sums);
        epilogue.run(sums);
    }
    await_stores<0>();
}

// The whole kernel. `prefetch_maps()` asks for the epilogue's, and `epilogue_of(warp)` makes one.
template <class Memory, class Prefetch, class Make>
DEVICE void run_roles(Memory& m, const Product& p, Prefetch prefetch_maps, Make epilogue_of) {
    if (threadIdx.x == 0) {
        prefetch_map(p.x);
        prefetch_map(p.weight);
        prefetch_maps();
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
        int warp = warp_id();
        consume(m, p, warp / 4, epilogue_of(warp));
        sync_cluster();
    }
}
