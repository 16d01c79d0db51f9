// All of attention's backward in one pass: five products and one exponential a score, where the dq and dkv
// kernels together need seven and two.
//
// A block takes a whole head, one tile of keys after another. So it alone adds to that head's dq, in a
// fixed order and without atomics. A step has two halves, with a barrier between them:
//     each warp takes its keys, adds to their dk and dv, and leaves their ds in shared memory
//     each warp takes a patch of the step's dq, and adds ds k over all the tile's keys
// Between tiles the sums of dq wait in global memory, and as far as they fit, in L2.
#include "attention/attention_key_tile.cuh"

static_assert(HEAD <= WIDTH && GROUP == 1 && !WINDOWED && !ROTARY);

// A warp's patch of dq is 16 queries by PATCH columns.
constexpr int PATCHES_ACROSS = THREADS / 32 / (STEP / 16), PATCH = WIDTH / PATCHES_ACROSS;
static_assert(PATCH % 16 == 0);

// Whether the registers can hold the earlier sums of dq while the keys are multiplied.
constexpr bool FETCHES_EARLY = sizeof(T) == 2;

using SharedGradient = SharedMatrix<ROWS, STEP>;

// Once v is in registers, its place takes every other step's ds. A warp can then go on to the next step while
// others still read this one's, so that its exponentials run beside their products.
constexpr bool TWO_GRADIENTS = HELD && STEP <= WIDTH;

struct Memory : KeyMemory {
    SharedGradient gradient;

    DEVICE SharedGradient& ds(int turn) {
        return TWO_GRADIENTS && turn % 2 ? reinterpret_cast<SharedGradient&>(operands.resident[1]) : gradient;
    }

#if ASYNC_COPIES
    StepOperand out;
    DEVICE StepOperand& out_staging() { return out; }
#else
    DEVICE StepOperand& out_staging() { return operands.streamed[0][0]; }  // unused: `out` stays in registers
#endif
};

// The steps of a tile in the order of their turns. Every other tile goes backwards, so that it starts with
// the q, dout and dq that the last one left in L2.
struct Steps {
    int start, direction, count;

    DEVICE Steps(const Tile& tile) {
        int first = tile.first_query_step(), end = tile.query_steps();
        bool backwards = tile.index % 2;
        start = backwards ? end - 1 : first;
        direction = backwards ? -1 : 1;
        count = end - first;
    }

    DEVICE int operator[](int turn) const { return start + turn * direction; }
};

// With a head's first tile, works out each step's lse and delta = dout . out, and stores them for the later
// tiles. A thread multiplies the pieces that it copied itself, so this needs no barrier of its own.
struct Description {
    using OutCopy = HeadCopy<STEP>;

    HeadMatrix out;
    StepOperand& staging;
    OutCopy copy;
    float lse;  // of the query that this thread writes

    DEVICE void start(const Tile& tile, int step) {
        copy.start(staging, out, step * STEP);
        int query = step * STEP + OutCopy::row(own_pass());
        lse = own_pass() < OutCopy::PASSES && query < tile.length ? *tile.lse(query) : INFINITE;
    }

    // Before the step is awaited.
    DEVICE void finish(QueryRecords& records, const Operands<2>& operands, const Tile& tile, int step,
                       const Gradients& g) const {
        static_assert(STEP >= OutCopy::DOWN && OutCopy::PASSES <= OutCopy::ACROSS);
        await_copies();
        float delta = 0;
        UNROLL
        for (int i = 0; i < OutCopy::PASSES; i++) {
            float share = add_dot(0, copy.own_piece(staging, i), operands.coming_piece(1, i));
            float sum = warp_sum<OutCopy::ACROSS>(share);
            if (i == own_pass()) delta = sum * fast_reciprocal(dropout_scale(tile.a));
        }
        if (own_pass() >= OutCopy::PASSES) return;
        u32 query = OutCopy::row(own_pass());
        auto write = [&](Queries* to) {
            Queries::of(to[query / 16].lse, query % 16) = lse;
            Queries::of(to[query / 16].delta, query % 16) = delta;
        };
        write(records.queries);
        write(tile.queries(g, step * STEP));
    }

private:
    // The threads that copy a row share out its passes, and each writes the query of one.
    static DEVICE int own_pass() { return threadIdx.x % OutCopy::ACROSS; }
};

// Asks for a tile's rows, so that their way from memory is over when they are needed.
DEVICE void prefetch_tile(const HeadMatrix& matrix, int first_row) {
    constexpr int LINE = 128 / sizeof(T);
    int row = first_row + threadIdx.x;
    if (threadIdx.x >= ROWS || row >= matrix.rows) return;
    UNROLL
    for (int column = 0; column < HEAD; column += LINE) prefetch_to_l2(matrix.at(row, column));
}

// Keys past the end may have any weight, so their rows of ds must be zeros. A branch to clear them in the
// registers would cut a step's arithmetic in two, so the few warps that have any overwrite them afterwards.
DEVICE void clear_absent_keys(SharedGradient& ds, const Tile& tile) {
    constexpr int ACROSS = STEP / PIECE;
    int first = max(fragment_start(0), tile.length - tile.first_row()), end = fragment_start(FRAGMENTS);
    if (first >= end) return;
    __syncwarp();
#pragma unroll 1
    for (int row = first + lane_id() / ACROSS; row < end; row += 32 / ACROSS)
        *reinterpret_cast<uint4*>(ds.at(0, 0, row, lane_id() % ACROSS * PIECE)) = {};
}

// This warp's patch of each step's dq.
struct QueryPatch {
    static constexpr int QUADS = PATCH / 8;  // of values, in a thread

    float4* waiting;  // this thread's first quad of step 0
    float4 earlier[QUADS];
    BiasSums<PATCH> bias_sums;

    // `sums` has a fragment of WIDTH columns for each 16 queries of a head, and at most one spare for each
    // sequence. A thread reads back only what it wrote.
    DEVICE QueryPatch(const Tile& tile, float* sums) {
        i64 fragment =
            i64(tile.head) * (tile.a.tokens / 16 + tile.a.sequences) + tile.start / 16 + tile.sequence;
        waiting =
            reinterpret_cast<float4*>(sums + 16 * ((fragment + row() / 16) * WIDTH + column())) + lane_id();
    }

    // Starts to load the sums of the tiles before this one.
    DEVICE void fetch(const Tile& tile, int step) {
        bool wanted = tile.index > 0 && exists(tile, step);
        UNROLL
        for (int n = 0; n < QUADS; n++) earlier[n] = wanted ? __ldcg(quad(step, n)) : float4{};
    }

    // Adds this tile's keys. After the last ones that the step sees, the result goes to dqkv.
    DEVICE void add(const SharedGradient& ds, const TileOperand& k, const Tile& tile, int step,
                    const Gradients& g) {
        float dq[1][PATCH / 2];
        UNROLL
        for (int n = 0; n < QUADS; n++) reinterpret_cast<float4*>(dq[0])[n] = earlier[n];
        add_product<ROWS, PATCH>(
            dq, [&](int, int key) { return Left::load_transposed(ds, key, row()); },
            [&](int key, int n) { return Right::load(k, key, column() + n); });

        if (tile.meets_last(step)) {
            Tile rows = tile;  // as if the head were one tile of queries
            rows.index = 0;
            rows.warp = (step * STEP + row()) / 16;
            bias_sums.store_and_add(dq[0], SCALE * dropout_scale(tile.a), rows, g, QUERY, column());
        } else if (exists(tile, step)) {
            UNROLL
            for (int n = 0; n < QUADS; n++) __stcg(quad(step, n), reinterpret_cast<float4*>(dq[0])[n]);
        }
    }

private:
    static DEVICE int row() { return threadIdx.x / 32 / PATCHES_ACROSS * 16; }
    static DEVICE int column() { return threadIdx.x / 32 % PATCHES_ACROSS * PATCH; }
    static DEVICE bool exists(const Tile& tile, int step) { return step * STEP + row() < tile.length; }
    DEVICE float4* quad(u32 step, int n) const { return waiting + step * (STEP * WIDTH / 4) + 32 * n; }
};

KERNEL __launch_bounds__(THREADS, BLOCKS)
    attention_joint(const T* qkv, const T* out, const T* dout, const __grid_constant__ Attention a,
                    const __grid_constant__ Gradients g, float* waiting_dq) {
    await_previous_kernel();
    u32 head, sequence = a.heads.divide(gridDim.x - 1 - blockIdx.x, head);  // the last tokens are still in L2
    Tile tile(a, sequence, head);

    Memory& memory = dynamic_memory<Memory>();
    Operands<2> operands = key_operands(memory, qkv, dout, tile);
    QueryPatch dq(tile, waiting_dq);
    BiasSums<WIDTH> value_sums;
    RecordsCopy records(tile, g, false);
    Description description{head_of(out, tile, tile.hidden()), memory.out_staging()};

    // All that a turn needs beside its operands. In the first tile, turns and steps are the same.
    auto start_records = [&](int turn) {
        records.start(memory.records[turn % 2], Steps(tile)[turn]);
        if (tile.index == 0) description.start(tile, turn);
    };
    auto finish_records = [&](int turn) {
        records.finish(memory.records[turn % 2]);
        if (tile.index == 0) description.finish(memory.records[turn % 2], operands, tile, turn, g);
    };
    auto start_tile = [&] {
        if (tile.empty()) return;
        records = RecordsCopy(tile, g, tile.index > 0);
        start_records(0);
        operands.start_tile(tile.first_row(), Steps(tile)[0]);
    };

    start_tile();
    while (!tile.empty()) {
        Steps steps(tile);
        KeyTile keys;
        auto start_turn = [&](int turn) {
            if (turn < steps.count) {
                start_records(turn);
                operands.start_step(steps[turn]);
            } else if (turn == steps.count) {
                prefetch_tile(operands.resident[0], tile.first_row() + ROWS);
                prefetch_tile(operands.resident[1], tile.first_row() + ROWS);
            }
        };

        finish_records(0);
        operands.await_tile();
        start_turn(1);
        for (int turn = 0; turn < steps.count; turn++) {
            auto share = [&](const Rounded<PART>(&ds)[FRAGMENTS], int first) {
                UNROLL
                for (int f = 0; f < FRAGMENTS; f++) ds[f].store(memory.ds(turn), fragment_start(f), first);
            };
            // Half the warps add a step's dq only after the next one's keys, so that two warps which share a
            // scheduler are seldom both at their exponentials.
            bool late = TWO_GRADIENTS && threadIdx.x >= THREADS / 2;
            if (FETCHES_EARLY && turn >= late) dq.fetch(tile, steps[turn - late]);
            if (has_work(tile)) keys.add_step(operands, memory.records[turn % 2], tile, steps[turn], share);
            clear_absent_keys(memory.ds(turn), tile);
            if (!FETCHES_EARLY) dq.fetch(tile, steps[turn]);
            if (late && turn)
                dq.add(memory.ds(turn - 1), memory.operands.resident[0], tile, steps[turn - 1], g);
            if (turn + 1 < steps.count) finish_records(turn + 1);
            operands.await_step();
            start_turn(turn + 2);
            if (late && turn + 1 == steps.count) dq.fetch(tile, steps[turn]);
            if (!late || turn + 1 == steps.count)
                dq.add(memory.ds(turn), memory.operands.resident[0], tile, steps[turn], g);
            if (!TWO_GRADIENTS || turn + 1 == steps.count) __syncthreads();
        }

        // The next tile loads while this one's results are stored.
        Tile finished = tile;
        tile.index++;
        start_tile();
        keys.store(finished, g, value_sums);
    }

    dq.bias_sums.finish(partial_sums(g, tile, sequence, QUERY));
    value_sums.finish(partial_sums(g, tile, sequence, VALUE));
    clear_partial_sums(g, tile, sequence, KEY);
}
