// Up to four weight gradients dyᵀ x over the same tokens, in one launch, on wgmma and TMA.
//
// One such product has few tiles and a very long inner loop, so it cannot fill the card with tiles that
// are large enough. A layer's four can. Clusters take whole pairs of tiles while there is one for each.
// The remaining pairs are cut into parts along the tokens, which `join_parts` adds in a fixed order.
// Clusters that run together are at the same tokens, so each operand comes from memory about once.
//
// Roles, in a resident block of a cluster of two. The blocks take tiles one above the other, and each
// loads half of x for both.
//     consumers      a warpgroup for each 64 rows of the tile
//     producer       one thread of the last warpgroup
// Barriers
//     ring           STAGES of TILE_K tokens; a stage is empty once both blocks have read it
//
// Constants
//     ELEMENT    the type of dy and x
//     TILE_M     rows of a tile
//     TILE_N     columns of a tile
//     STAGES     of the ring
#include "common/any_float.cuh"
#include "common/squares.cuh"
#include "common/wgmma.cuh"

constexpr int TILE_K = 64, THREADS = 2 * TILE_M + 128;
constexpr int BANDS = TILE_M / 16;  // of rows, one for each warp of the consumers
constexpr int STRIPS = TILE_N / 8;  // of eight columns, in each of which a consumer has four sums
constexpr int BATCH = 4;            // strips that a warp finishes together

struct Gradient {
    TensorMap dy;
    TensorMap x;
    void* out;
    double* squares;  // of `out`, for each 16 rows of each tile; or null
    int rows;
    int columns;
    int type;
    int accumulate;
};

struct Group {
    Gradient gradients[4];
    float* parts;  // [splits][cut][2][BANDS][STRIPS][32][4]
    int steps;
    int whole;  // pairs that one cluster finishes
    int cut;    // the pairs after those
    int splits;
};

struct Memory {
    SharedTile<TILE_K, TILE_M> dy[STAGES];
    SharedTile<TILE_K, TILE_N> x[STAGES];
    Ring<STAGES> ring;
};

// One of a pair's two tiles. Pairs are numbered through all gradients, along the shorter side first.
struct Tile {
    const Gradient* gradient;
    int number, row, column;

    DEVICE Tile(const Group& group, int pair, int half) {
        for (gradient = group.gradients;; gradient++) {
            int down = ceil_div(gradient->rows, 2 * TILE_M), across = ceil_div(gradient->columns, TILE_N);
            if (pair < down * across) {
                bool wide = gradient->columns > gradient->rows;
                number = 2 * pair + half;
                row = ((wide ? pair % down : pair / across) * 2 + half) * TILE_M;
                column = (wide ? pair / down : pair % across) * TILE_N;
                return;
            }
            pair -= down * across;
        }
    }

    // A warp's sums for a batch of strips in the tile's 16 rows of number `band`.
    DEVICE void finish(const float* sums, int band, int first_strip, Squares& squares) const {
        // Neighbouring lanes trade strips, so that each has four columns of every second one.
        bool odd = lane_id() % 2;
        float fours[BATCH][4];
        UNROLL
        for (int i = 0; i < 2 * BATCH; i++) {
            const float* own = sums + i / 4 * 8 + i % 4;
            float traded = __shfl_xor_sync(ALL_LANES, odd ? own[0] : own[4], 1);
            fours[i / 2][i % 2] = odd ? traded : own[0];
            fours[i / 2][i % 2 + 2] = odd ? own[4] : traded;
        }
        int top = row + 16 * band + fragment_row(), columns = gradient->columns;
        int left = column + 8 * (first_strip + odd) + fragment_column() / 4 * 4;
        auto for_each = [&](auto visit) {
            UNROLL
            for (int i = 0; i < BATCH; i++) {
                int down = top + i % 2 * 8, across = left + i / 2 * 16;
                if (down < gradient->rows && across < columns) visit(fours[i], i64(down) * columns + across);
            }
        };
        auto finish_as = [&](auto* out) {
            if (gradient->accumulate)
                for_each([&](float* four, i64 at) {
                    auto old = load<4>(out + at);
                    UNROLL
                    for (int j = 0; j < 4; j++) four[j] += old[j];
                });
            for_each([&](float* four, i64 at) {
                store<4>(out + at, four);
                if (gradient->squares) add_squares<4>(squares, four);
            });
        };
        if (gradient->type == FLOAT32)
            finish_as(static_cast<f32*>(gradient->out));
        else
            finish_as(static_cast<T*>(gradient->out));
    }

    DEVICE void leave_squares(int band, Squares sum) const {
        if (gradient->squares) gradient->squares[number * BANDS + band] = sum;
    }
};

// What a cluster does at one time: a whole pair, or a part of a cut one.
struct Work {
    int pair, part, first_step, end_step;  // `part` counts through `Group::parts`, or is negative

    DEVICE Work(const Group& group, int number) : part(number - group.whole) {
        int split = part < 0 ? 0 : part / group.cut, splits = part < 0 ? 1 : group.splits;
        pair = number - split * group.cut;
        first_step = group.steps * split / splits;
        end_step = group.steps * (split + 1) / splits;
    }
};

template <class Visit> DEVICE void for_each_work(const Group& group, Visit visit) {
    for (int i = blockIdx.x / 2; i < group.whole + group.cut * group.splits; i += gridDim.x / 2)
        visit(Work(group, i));
}

DEVICE float* strip_of_part(const Group& group, int part, int half, int band, int strip) {
    return group.parts + 4 * ((((2 * part + half) * BANDS + band) * STRIPS + strip) * 32 + lane_id());
}

DEVICE void produce(Memory& m, const Group& group) {
    PipelineState<STAGES> stage;
    int half = blockIdx.x % 2;
    for_each_work(group, [&](Work work) {
        Tile tile(group, work.pair, half);
#pragma unroll 1
        for (int k = work.first_step * TILE_K; k < work.end_step * TILE_K; k += TILE_K, stage.advance()) {
            Barrier& done = m.ring.acquire(stage, sizeof(m.dy[0]) + sizeof(m.x[0]));
            UNROLL
            for (int i = 0; i < TILE_M / 64; i++)
                load_box(m.dy[stage.index].panels[i], tile.gradient->dy, done, tile.row + 64 * i, k);
            UNROLL
            for (int i = 0; i < TILE_N / 64; i++)
                load_box_for_pair(m.x[stage.index].panels[i][half * TILE_K / 2], tile.gradient->x, done,
                                  tile.column + 64 * i, k + half * TILE_K / 2, EVICT_NORMAL);
        }
    });
}

DEVICE void multiply(float (&sums)[4 * STRIPS], Memory& m, PipelineState<STAGES>& stage, int steps) {
    auto release = [&](u32 index) {
        if (lane_id() < 2) m.ring.empty[index].arrive_at(lane_id());
    };
    int rows = warp_id() / 4 * 64;
    u32 previous;
    __builtin_assume(steps > 0);
    for (int step = 0; step < steps; step++, stage.advance()) {
        m.ring.wait(stage);
        begin_products();
        UNROLL
        for (int k = 0; k < TILE_K; k += 16)
            wgmma<N_CONTIGUOUS, M_CONTIGUOUS>(sums, m.dy[stage.index].descriptor(k, rows),
                                              m.x[stage.index].descriptor(k, 0), step || k);
        commit_products();
        await_products<1>();
        if (step) release(previous);
        previous = stage.index;
    }
    await_products<0>();
    fence_operand(sums);
    release(previous);
}

DEVICE void consume(Memory& m, const Group& group) {
    PipelineState<STAGES> stage;
    int half = blockIdx.x % 2, band = warp_id();
    for_each_work(group, [&](Work work) {
        float sums[4 * STRIPS];
        multiply(sums, m, stage, work.end_step - work.first_step);
        if (work.part < 0) {
            Tile tile(group, work.pair, half);
            Squares squares = 0;
            UNROLL
            for (int i = 0; i < STRIPS; i += BATCH) tile.finish(sums + 4 * i, band, i, squares);
            squares = warp_sum(squares);
            if (lane_id() == 0) tile.leave_squares(band, squares);
        } else {
            UNROLL
            for (int i = 0; i < STRIPS; i++)
                store<4>(strip_of_part(group, work.part, half, band, i), sums + 4 * i);
        }
    });
}

KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    grad_weights_hopper(const __grid_constant__ Group group) {
    auto& m = shared_memory<Memory>();
    if (threadIdx.x == 0) {
        m.ring.init(2 * BANDS);
        publish_barriers();
    }
    sync_cluster();
    await_previous_kernel();
    if (warp_id() >= BANDS) {
        shrink_registers<32>();
        if (warp_id() == BANDS && elect_one()) produce(m, group);
        sync_cluster();  // a block must outlive its partner's last signal to it
    } else {
        grow_registers<TILE_M == 192 ? 160 : 232>();
        consume(m, group);
        sync_cluster();
    }
}

// Its grid is the cut pairs' tiles, by their bands.
KERNEL __launch_bounds__(STRIPS / BATCH * 32) join_parts(const __grid_constant__ Group group) {
    int pair = blockIdx.x / 2, half = blockIdx.x % 2, band = blockIdx.y, first_strip = warp_id() * BATCH;
    Tile tile(group, group.whole + pair, half);
    await_previous_kernel();
    float sums[4 * BATCH] = {};
#pragma unroll 2
    for (int part = pair; part < group.cut * group.splits; part += group.cut) {
        UNROLL
        for (int i = 0; i < BATCH; i++) {
            auto four = load_once<4>(strip_of_part(group, part, half, band, first_strip + i));
            UNROLL
            for (int j = 0; j < 4; j++) sums[4 * i + j] += four[j];
        }
    }
    Squares squares = 0;
    tile.finish(sums, band, first_strip, squares);
    squares = block_sum(squares);
    if (threadIdx.x == 0) tile.leave_squares(band, squares);
}
