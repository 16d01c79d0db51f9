// dk and dv for a tile of keys on wgmma and TMA, as each of Hopper's backward kernels computes them. Scores
// are transposed, so that they are the next products' left operands as they lie in the registers. Dropout
// bits are stored by query: ldmatrix transposes them too.
#pragma once
#include "attention/attention_pipeline.cuh"

static_assert(ROWS == KEY_BLOCK);

// Whether the registers can hold a step's scores while the last step's products still run.
constexpr bool OVERLAP_STEPS = WIDTH + 2 * STEP <= 192;
// Whether they also have room for delta and the dropout bits before the scores are exponentiated.
constexpr bool EARLY_READS = OVERLAP_STEPS && !DISTANCE_BIAS && (MASK == NO_MASK || !DROPOUT);

struct KeyMemory {
    TileOperand k[TILE_BUFFERS], v[TILE_BUFFERS];
    StepOperand q[STAGES], dout[STAGES];
    uint4 bits[STAGES][STEP];
    Rings rings;
    CodeWriter writer;
};

using StepQueries = Queries[STEP / 16];

// For the kernels that load lse and delta, and whose keys store their own results.
struct SplitMemory : KeyMemory {
    StepQueries queries[STAGES];
    float sums[2][WARPS][WIDTH];
};

// A warp's 16 rows of a gradient, regrouped so that a store writes whole rows. Straight from the
// fragment, each would touch eight lines.
struct WholeRows {
    static constexpr int LANES = WIDTH / 8, AT_ONCE = 32 / LANES;  // lanes to a row, and rows to a store
    uint4 pieces[16 / AT_ONCE];

    // Scales `x`, and overwrites this warp's rows of `staging`.
    DEVICE WholeRows(Accumulator& x, float scale, TileOperand& staging) {
        int row = threadIdx.x / 32 * 16;
        u32 packed[WIDTH / 4];
        UNROLL
        for (int i = 0; i < WIDTH / 2; i++) x[i] *= scale;
        pack_fragment(x, packed);
        UNROLL
        for (int n = 0; n < WIDTH; n += 16) store_matrices(staging.fragment_address(row, n), packed + n / 4);
        __syncwarp();
        UNROLL
        for (int i = 0; i < 16 / AT_ONCE; i++)
            pieces[i] =
                *static_cast<uint4*>(__cvta_shared_to_generic(staging.address(row, 0, down(i), across())));
        __syncwarp();
    }

    DEVICE void store(const Tile& tile, const Gradients& g, Third third) const {
        int first = tile.first_row() + 16 * tile.warp, stride = tile.qkv_stride();
        T* to = g.dqkv + i64(tile.start + first + down(0)) * stride + tile.third_start(third) +
                tile.third_head(third) * HEAD + across();
        UNROLL
        for (int i = 0; i < 16 / AT_ONCE; i++, to += AT_ONCE * stride)
            store_for_later_if(first + down(i) < tile.length && (HEAD == WIDTH || across() < HEAD), to,
                               pieces[i]);
    }

private:
    static DEVICE int down(int i) { return i * AT_ONCE + lane_id() / LANES; }
    static DEVICE int across() { return lane_id() % LANES * 8; }

    // Left to the compiler, this became four stores of four bytes.
    static DEVICE void store_for_later_if(bool wanted, void* to, uint4 x) {
        asm volatile(
            "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cs.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(
                int(wanted)),
            "l"(__cvta_generic_to_global(to)), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
    }
};

// In place of a `Handover`, where no one else needs ds.
struct NoHandover {
    static constexpr bool LATE_DELTA = false;          // whether delta is read only once the scores are there
    static constexpr bool EXPONENTIALS_FIRST = false;  // whether they must all come before the wait for dp

    DEVICE void store(const Tile&, Packed&) {}
    DEVICE void publish() {}
};

// Scales a warpgroup's rows of dk and dv, and stores their codes. `staging` has room for them.
DEVICE void store_key_codes(Accumulator& dk, Accumulator& dv, const Tile& tile, const Gradients& g,
                            const CodeWriter& writer, TileOperand& staging) {
    GradientCodes keys{tile, g, KEY, StagedCodes::within(staging, 0)},
        values{tile, g, VALUE, StagedCodes::within(staging, 1)};
    keys.put(writer, dk, SCALE * dropout_scale(tile.a));
    values.put(writer, dv, dropout_scale(tile.a));
    sync_warpgroup();
    keys.send();
    values.send();
}

// Each thread that loads or multiplies has one of these, and calls its methods for every tile.
template <class Memory> struct KeyPipeline {
    Memory& m;
    PipelineState<TILE_BUFFERS> buffer;
    PipelineState<STAGES> stage;
    int sums_buffer = 0;

    // `more(member, step, done)` may load `more_bytes` with each step.
    template <class More>
    DEVICE void load(const Tile& tile, const TensorMap& qkv_tiles, const TensorMap& qkv_steps,
                     const TensorMap& dout_steps, Eviction query_eviction, int more_bytes, More more) {
        if (tile.empty()) return;
        Barrier& loaded = m.rings.tiles.acquire(buffer, 2 * sizeof(TileOperand));
        load_head(m.k[buffer.index], qkv_tiles, loaded, tile, KEY, tile.first_row(), EVICT_FIRST);
        load_head(m.v[buffer.index], qkv_tiles, loaded, tile, VALUE, tile.first_row(), EVICT_FIRST);
        buffer.advance();
#pragma unroll 1
        for (int member = 0; member < GROUP; member++)
            load_queries(tile.for_member(member), qkv_steps, dout_steps, query_eviction, more_bytes, more);
    }

    // The same, where an earlier kernel has left lse and delta in `g.queries`.
    DEVICE void load_with_queries(const Tile& tile, const TensorMap& qkv_tiles, const TensorMap& qkv_steps,
                                  const TensorMap& dout_steps, const Gradients& g) {
        load(tile, qkv_tiles, qkv_steps, dout_steps, EVICT_NORMAL, sizeof(StepQueries),
             [&](const Tile& member, int step, Barrier& done) {
                 load_bytes(m.queries[stage.index], member.queries(g, step * STEP), sizeof(StepQueries),
                            done);
             });
    }

    // Adds to dk and dv. `queries_of(step)` gives a step's lse and delta, once its stage is full.
    template <class Handover, class QueriesOf>
    DEVICE void multiply(Accumulator& dk, Accumulator& dv, const Tile& tile, Handover& handover,
                         QueriesOf queries_of) {
        int previous = -1;
#pragma unroll 1
        for (int member = 0; member < GROUP; member++)
            add_head(dk, dv, tile.for_member(member), handover, queries_of, previous);
        sync_warpgroup();  // all four warps have read v, which now makes way for the results
        if (OVERLAP_STEPS) {
            await_products<0>();
            fence_operand(dv);
            fence_operand(dk);
            m.rings.steps.release(previous);
        }
    }

    // The same, after `load_with_queries`.
    template <class Handover>
    DEVICE void multiply(Accumulator& dk, Accumulator& dv, const Tile& tile, Handover& handover) {
        multiply(dk, dv, tile, handover, [&](int) { return m.queries[stage.index]; });
    }

    // Scales the gradients, and releases the tile.
    DEVICE void store(Accumulator& dk, Accumulator& dv, const Tile& tile, const Gradients& g) {
        if (CODES) {
            store_key_codes(dk, dv, tile, g, m.writer, m.v[buffer.index]);
            release_tile();
        } else {
            WholeRows keys(dk, SCALE * dropout_scale(tile.a), m.v[buffer.index]),
                values(dv, dropout_scale(tile.a), m.v[buffer.index]);
            release_tile();
            keys.store(tile, g, KEY);
            values.store(tile, g, VALUE);
        }
        m.rings.scheduling_fence.pass();  // summed beside the stores, it would spill
        fence_operand(dv);
        if (BIAS_SUMS) tile.store_column_sums(dv, g, VALUE, m.sums[sums_buffer ^= 1], sync_warpgroup);
    }

    DEVICE void release_tile() {
        fence_async();
        m.rings.tiles.release(buffer.index);
        buffer.advance();
    }

private:
    template <class More>
    DEVICE void load_queries(const Tile& tile, const TensorMap& qkv_steps, const TensorMap& dout_steps,
                             Eviction query_eviction, int more_bytes, More more) {
#pragma unroll 1
        for (int step = tile.first_query_step(); step < tile.query_steps(); step++, stage.advance()) {
            Barrier& done = m.rings.steps.acquire(
                stage, 2 * sizeof(StepOperand) + DROPOUT * sizeof(m.bits[0]) + more_bytes);
            load_head(m.q[stage.index], qkv_steps, done, tile, QUERY, step * STEP, query_eviction);
            load_head(m.dout[stage.index], dout_steps, done, tile, QUERY, step * STEP, query_eviction);
            if (DROPOUT)
                load_bytes(m.bits[stage.index], tile.bits(step * STEP, tile.first_row()), sizeof(m.bits[0]),
                           done, EVICT_FIRST);
            more(tile, step, done);
        }
    }

    // Meets one head's queries. The last products may still be reading stage `previous` when it returns.
    template <class Handover, class QueriesOf>
    DEVICE void add_head(Accumulator& dk, Accumulator& dv, const Tile& tile, Handover& handover,
                         QueriesOf queries_of, int& previous) {
        KeyGradient key(tile);
        m.rings.tiles.wait(buffer);

        int first_row = warp_id() / 4 * 64, first = tile.first_query_step(), end = tile.query_steps();
        __builtin_assume(first < end);
        for (int step = first; step < end; step++, stage.advance()) {
            Scores s, dp;
            Packed p, ds;
            Columns lse, delta;
            u32 bits[STEP / 8];
            auto read_bits = [&] {
                if (DROPOUT) {
                    UNROLL
                    for (int n = 0; n < STEP / 8; n += 4)
                        load_matrices_transposed(bits + n,
                                                 shared_address(&m.bits[stage.index][8 * n + lane_id()]));
                }
            };

            // Reads come as early as the registers allow, since products keep shared memory busy.
            m.rings.steps.wait(stage);
            const Queries* queries = queries_of(step);
            lse.read(queries, &Queries::lse);
            if (EARLY_READS && !Handover::LATE_DELTA) delta.read(queries, &Queries::delta);
            if (EARLY_READS) read_bits();
            start_scores(s, m.k[buffer.index], first_row, m.q[stage.index]);
            start_scores(dp, m.v[buffer.index], first_row, m.dout[stage.index]);
            await_products<1>();
            fence_operand(s);
            if (OVERLAP_STEPS && previous >= 0) m.rings.steps.release(previous);
            if (EARLY_READS && Handover::LATE_DELTA) delta.read(queries, &Queries::delta);
            key.weights(s, lse, step * STEP);
            if (!EARLY_READS) {
                delta.read(queries, &Queries::delta);
                read_bits();
            }
            if (Handover::EXPONENTIALS_FIRST) {
                fence_operand(s);
                m.rings.scheduling_fence.pass();
            }
            await_products<0>();
            fence_operand(dp);
            key.gradient(s, dp, delta, bits);
            pack_fragment(s, p);
            pack_fragment(dp, ds);
            start_accumulate(dv, p, m.dout[stage.index]);
            handover.store(tile, ds);
            start_accumulate(dk, ds, m.q[stage.index]);
            handover.publish();
            previous = stage.index;
            if (!OVERLAP_STEPS) {
                await_products<0>();
                fence_operand(dv);
                fence_operand(dk);
                m.rings.steps.release(previous);
            }
        }
    }
};
