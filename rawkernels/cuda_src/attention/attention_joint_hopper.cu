// All of attention's backward in one pass: five products and one exponential a score, where the dq and
// dkv kernels together need seven and two.
//
// A block takes a whole head, one tile of keys after another. So it alone adds to that head's dq, in a
// fixed order and without atomics. Between tiles the sums wait in shared memory, or else in L2.
//
// Roles
//     keys           warpgroups 0 and 1 compute dk and dv, and leave each step's ds in shared memory
//     queries        warpgroup 2 adds ds k to dq, and with DISTANCE_BIAS sums ds by distance
//     producer       one thread of warpgroup 3, which issues all loads
//     statistics     two more of its warps, a thread to a query, which supply lse and delta = dout . out
// Barriers
//     tiles          a ring of TILE_BUFFERS: k and v, from the producer to keys and queries
//     steps          a ring of STAGES: q, dout, dropout bits and lse, from producer and statistics to keys
//     out_ring       a ring of 2: a step of `out` for statistics, loaded only with the first tile to meet it
//     delta_ready    for each stage, that delta is there too
//     ds_ring        one buffer of ds, from keys to queries
//     named 1 + g    joins warpgroup g's four warps, around staging results and adding up the bias sums
//
// Constants
//     LONGEST            the longest sequence that it takes
//     GLOBAL_DQ_BYTES    a block's scratch for partial dq; 0 if shared memory holds it all
#include "attention/attention_handover.cuh"

constexpr int KEY_REGISTERS = WIDTH == 32 ? 192 : 200, QUERY_REGISTERS = 80;
constexpr int STEPS = LONGEST / STEP;
constexpr int SHARED_STEPS = GLOBAL_DQ_BYTES ? 3 : STEPS;  // the steps whose dq shared memory has room for
constexpr int MOST_RANKED = 256;

// One step's dq between two tiles, in 24 bits a value: three of every four lend the fourth their lowest
// byte. That is 16 times finer than the result in float16. A thread reads back only what it wrote.
struct PartialDq {
    static constexpr int PIECES = 3 * WIDTH / 32;
    using Share = uint4[PIECES];

    uint4 pieces[PIECES][128];

    static DEVICE void narrow(const Accumulator& x, Share& to) {
        u32* words = &to[0].x;
        UNROLL
        for (int i = 0; i < WIDTH / 8; i++) {
            UNROLL
            for (int j = 0; j < 3; j++)
                words[3 * i + j] =
                    __byte_perm(__float_as_uint(x[4 * i + j]), __float_as_uint(x[4 * i + 3]), 0x3215 + j);
        }
    }

    static DEVICE void add_to(Accumulator& x, const Share& from) {
        UNROLL
        for (int i = 0; i < WIDTH / 8; i++) {
            const u32* words = &from[0].x + 3 * i;
            UNROLL
            for (int j = 0; j < 3; j++) x[4 * i + j] += __uint_as_float(words[j]);
            x[4 * i + 3] +=
                __uint_as_float(__byte_perm(__byte_perm(words[0], words[1], 0x0400), words[2], 0x4210));
        }
    }
};

static_assert(GLOBAL_DQ_BYTES == 0 || GLOBAL_DQ_BYTES == STEPS * sizeof(PartialDq));

struct Memory : KeyMemory {
    StepOperand out[2];
    SharedGradient ds[1];
    PartialDq shared_dq[SHARED_STEPS];
    float lse[LONGEST], delta[LONGEST];
    float query_sums[2][WARPS][WIDTH];
    u8 by_length[MOST_RANKED];
    Ring<2> out_ring;
    Ring<1> ds_ring;
    Barrier delta_ready[STAGES];
    float distance_sums[2 * LONGEST / ROWS][ROWS];
    StagedCodes dq_codes;
};

// A head's gradient of the bias by distance. A thread has the sums of every ROWS-th distance to itself: at
// place n is that of key - query = n * ROWS + own - LONGEST.
struct DistanceSums {
    Memory& m;

    static DEVICE int own() { return opaque(threadIdx.x) % u32(ROWS); }  // not kept in a register

    DEVICE void clear() const {
        for (auto& sums : m.distance_sums) sums[own()] = 0;
    }

    // The thread's diagonal of ds leaves it on the right, and comes in again on the left as another.
    DEVICE void add(const Tile& tile, int step) const {
        u32 first_key = (own() + step * STEP) % ROWS;
        float right = 0, left = 0;
#pragma unroll 8
        for (u32 query = 0; query < STEP; query++) {
            float ds = m.ds[0].at(query, (first_key + query) % ROWS);
            if (first_key + query < ROWS)
                right += ds;
            else
                left += ds;
        }
        u32 place = (LONGEST + tile.first_row() + first_key - step * STEP) / ROWS;
        m.distance_sums[place][own()] += right;
        if (first_key + STEP > ROWS) m.distance_sums[place - 1][own()] += left;
    }

    // To [sequence][2 * max_length][head].
    DEVICE void store(const Tile& tile, float* partial, int max_length) const {
        UNROLL
        for (int n = 0; n < 2 * LONGEST / ROWS; n++) {
            u32 row = max_length - (n * ROWS + own() - LONGEST);
            // Row 0 is a distance that no score has. At the longest length, it takes the other such place.
            if (row == 2 * LONGEST) row = 0;
            if (row < 2 * max_length)
                partial[(i64(tile.sequence) * 2 * max_length + row) * tile.heads() + tile.head] =
                    m.distance_sums[n][own()] * dropout_scale(tile.a);
        }
    }
};

// A head's work grows with the square of its length, and a block has few heads. Blocks get even shares
// by dealing them out longest first, in turn from the left and from the right.
struct Schedule {
    const Attention& a;
    u8 (&by_length)[MOST_RANKED];
    bool ranked;

    // All threads call this once. Ties go from last to first, as the kernel before left them in L2.
    DEVICE Schedule(const Attention& a, u8 (&by_length)[MOST_RANKED], bool uneven)
        : a(a), by_length(by_length), ranked(uneven && a.sequences <= MOST_RANKED) {
        if (!ranked) return;
        if (int own = threadIdx.x; own < a.sequences) {
            int rank = 0, length = a.offsets[own + 1] - a.offsets[own];
            for (int other = 0; other < a.sequences; other++)
                rank += a.offsets[other + 1] - a.offsets[other] + (other > own) > length;
            by_length[rank] = own;
        }
        __syncthreads();
    }

    // An empty sequence has one tile, which is empty.
    template <class Visit> DEVICE void for_each_tile(Visit visit) const {
        u32 heads = a.sequences * a.heads.value;
        for (u32 dealt = 0, seat = blockIdx.x; dealt + seat < heads;
             dealt += gridDim.x, seat = gridDim.x - 1 - seat) {
            u32 head, rank = a.heads.divide(dealt + seat, head);
            Tile tile(a, ranked ? by_length[rank] : a.sequences - 1 - rank, head);
            do {
                visit(tile);
                tile.index++;
            } while (!tile.empty());
        }
    }
};

// The first tile to meet a step computes delta, which comes a little after the stage. Later tiles only copy
// it.
DEVICE void supply_statistics(Memory& m, const Schedule& schedule) {
    u32 own = threadIdx.x - 32 * (PRODUCER_WARP + 1);
    PipelineState<STAGES> stage;
    PipelineState<2> out_stage;

    auto row_product = [&] {
        constexpr int PIECES = WIDTH / 8;
        float sum = 0;
#pragma unroll 2
        for (u32 i = 0; i < PIECES; i++) {
            // Both tiles have the same swizzle, so any order will do. This one uses all banks.
            u32 column = (i + own * PIECES / 8) % PIECES * 8;
            auto x = load<8>(m.out[out_stage.index].panels[0][own] + column),
                 y = load<8>(m.dout[stage.index].panels[0][own] + column);
            UNROLL
            for (int j = 0; j < 8; j++) sum = fmaf(x[j], y[j], sum);
        }
        return sum;
    };

    schedule.for_each_tile([&](const Tile& tile) {
        if (tile.index == 0) {
            float lse[STEPS];
            UNROLL
            for (int i = 0; i < STEPS; i++)
                lse[i] = i * STEP + own < tile.length ? *tile.lse(i * STEP + own) : INFINITE;
            UNROLL
            for (int i = 0; i < STEPS; i++) m.lse[i * STEP + own] = lse[i];
        }
#pragma unroll 1
        for (int step = tile.first_query_step(); step < tile.query_steps(); step++, stage.advance()) {
            int query = step * STEP + own;
            Queries& queries = m.queries[stage.index][own / 16];
            float lse = m.lse[query], delta = tile.met_before(step) ? m.delta[query] : 0;
            m.rings.steps.wait_until_free(stage);
            Queries::of(queries.lse, own % 16) = lse;
            Queries::of(queries.delta, own % 16) = delta;
            m.rings.steps.full[stage.index].arrive();
            if (!tile.met_before(step)) {
                m.rings.steps.wait(stage);
                m.out_ring.wait(out_stage);
                if (query < tile.length) delta = row_product() * fast_reciprocal(dropout_scale(tile.a));
                Queries::of(queries.delta, own % 16) = m.delta[query] = delta;
                m.out_ring.release(out_stage.index);
                out_stage.advance();
            }
            m.delta_ready[stage.index].arrive();
        }
    });
}

// The keys also wait for the statistics' delta.
struct LateHandover : Handover<Memory, 1> {
    using Handover::Handover;

    DEVICE void await_delta(const Tile& tile, int step, PipelineState<STAGES> stage) {
        if (!tile.met_before(step)) m.delta_ready[stage.index].wait(stage.parity);
    }
};

DEVICE void multiply_keys(Memory& m, const Schedule& schedule, const Gradients& g) {
    KeyPipeline keys{m};
    LateHandover handover(m);
    schedule.for_each_tile([&](const Tile& tile) {
        tile.clear_spare_slot(g);
        keys.multiply(tile, g, handover);
    });
}

DEVICE void multiply_queries(Memory& m, const Schedule& schedule, const Gradients& g, PartialDq* global_dq,
                             float* distance_partial, int max_length) {
    DistanceSums by_distance{m};
    PipelineState<TILE_BUFFERS> buffer;
    PipelineState<1> ds_stage;
    int sums_buffer = 0, own = threadIdx.x % 128;

    // A step of queries is half of a tile of them.
    auto store = [&](Accumulator& dq, Tile rows, int step) {
        rows.index = step / 2;
        rows.warp = step % 2 * 4 + rows.warp % 4;
        TurnBack turn_back(rows, g);
        turn_back(dq);
        if (CODES)
            store_query_codes(dq, rows, g, m.writer, m.dq_codes);
        else  // shared memory has no room left for `WholeRows`
            rows.store_gradient(dq, SCALE * dropout_scale(rows.a), g, QUERY);
        if (BIAS_SUMS) rows.store_column_sums(dq, g, QUERY, m.query_sums[sums_buffer ^= 1], sync_warpgroup);
        if (step % 2 == 0 && step + 1 == rows.query_steps()) {
            rows.warp += 4;
            rows.clear_column_sums(g, rows.index, QUERY);
        }
    };

    auto multiply = [&](const Tile& tile) {
        m.rings.tiles.wait(buffer);
#pragma unroll 1
        for (int step = tile.first_query_step(); step < tile.query_steps(); step++, ds_stage.advance()) {
            PartialDq::Share sums = {};
            if (tile.met_before(step) && step < SHARED_STEPS) {
                UNROLL
                for (int n = 0; n < PartialDq::PIECES; n++) sums[n] = m.shared_dq[step].pieces[n][own];
            } else if (tile.met_before(step)) {
                UNROLL
                for (int n = 0; n < PartialDq::PIECES; n++) sums[n] = __ldcg(&global_dq[step].pieces[n][own]);
            }

            Accumulator dq;
            m.ds_ring.wait(ds_stage);
            multiply_by_keys(dq, m.ds[0], m.k[buffer.index]);
            if (!DISTANCE_BIAS) m.ds_ring.release(0);
            PartialDq::add_to(dq, sums);
            if (DISTANCE_BIAS) {  // once `sums` has freed its registers
                by_distance.add(tile, step);
                m.ds_ring.release(0);
            }

            if (tile.meets_last(step)) {
                store(dq, tile, step);
                continue;
            }
            PartialDq::narrow(dq, sums);
            if (step < SHARED_STEPS) {
                UNROLL
                for (int n = 0; n < PartialDq::PIECES; n++) m.shared_dq[step].pieces[n][own] = sums[n];
            } else {
                UNROLL
                for (int n = 0; n < PartialDq::PIECES; n++) __stcg(&global_dq[step].pieces[n][own], sums[n]);
            }
        }
        m.rings.tiles.release(buffer.index);
        buffer.advance();
    };

    schedule.for_each_tile([&](const Tile& tile) {
        if (DISTANCE_BIAS && tile.index == 0) by_distance.clear();
        if (!tile.empty()) multiply(tile);
        if (DISTANCE_BIAS && tile.first_row() + ROWS >= tile.length)
            by_distance.store(tile, distance_partial, max_length);
    });
}

DEVICE void produce(Memory& m, const Schedule& schedule, const TensorMap& qkv_tiles,
                    const TensorMap& qkv_steps, const TensorMap& out_steps, const TensorMap& dout_steps) {
    KeyPipeline keys{m};
    PipelineState<2> out_stage;
    schedule.for_each_tile([&](const Tile& tile) {
        Eviction query_eviction = tile.first_row() + ROWS < tile.length ? EVICT_NORMAL : EVICT_FIRST;
        keys.load(tile, qkv_tiles, qkv_steps, dout_steps, query_eviction, 0,
                  [&](const Tile&, int step, Barrier&) {
                      if (tile.met_before(step)) return;
                      load_head(m.out[out_stage.index], out_steps,
                                m.out_ring.acquire(out_stage, sizeof(StepOperand)), tile, QUERY, step * STEP,
                                EVICT_FIRST);
                      out_stage.advance();
                  });
    });
}

KERNEL __launch_bounds__(JOINT_THREADS, 1)
    attention_joint_hopper(const __grid_constant__ TensorMap qkv_tiles,
                           const __grid_constant__ TensorMap qkv_steps,
                           const __grid_constant__ TensorMap out_steps,
                           const __grid_constant__ TensorMap dout_steps, const __grid_constant__ Attention a,
                           const __grid_constant__ Gradients g, PartialDq* global_dq, int uneven,
                           float* distance_partial, int max_length, int again) {
    Memory& m = shared_memory<Memory>();
    if (CODES && !GradientCodes::begin(m.writer, a, g, again, true)) return;
    if (threadIdx.x == 0) {
        prefetch_map(qkv_tiles);
        prefetch_map(qkv_steps);
        prefetch_map(out_steps);
        prefetch_map(dout_steps);
        m.rings.init(128, STEP);
        m.out_ring.init(STEP);
        m.ds_ring.init(128, 32 * WARPS);
        for (Barrier& barrier : m.delta_ready) barrier.init(STEP);
        publish_barriers();
    }
    __syncthreads();
    await_previous_kernel();
    Schedule schedule(a, m.by_length, uneven);

    int warp = warp_id();
    if (warp < QUERY_WARP) {
        grow_registers<KEY_REGISTERS>();
        multiply_keys(m, schedule, g);
    } else if (warp < PRODUCER_WARP) {
        shrink_registers<QUERY_REGISTERS>();
        multiply_queries(m, schedule, g, global_dq + blockIdx.x * STEPS, distance_partial, max_length);
    } else {
        shrink_registers<512 - 2 * KEY_REGISTERS - QUERY_REGISTERS>();
        if (warp == PRODUCER_WARP + 1 || warp == PRODUCER_WARP + 2)
            supply_statistics(m, schedule);
        else if (warp == PRODUCER_WARP && elect_one())
            produce(m, schedule, qkv_tiles, qkv_steps, out_steps, dout_steps);
    }
}
