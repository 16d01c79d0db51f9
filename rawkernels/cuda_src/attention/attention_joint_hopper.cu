// All of attention's backward in one pass: five products and one exponential a score, where the dq and
// dkv kernels together need seven and two.
//
// A block takes a whole head, one tile of keys after another. So it alone adds to that head's dq, in a
// fixed order and without atomics. Each step of queries has a slot of shared memory, which holds in turn its
// rows of `out`, its dq between two tiles, and its finished dq. dv leaves in place of v.
//
// Roles
//     keys           warpgroups 0 and 1 compute dk and dv, and leave each step's ds in shared memory
//     queries        warpgroup 2 adds ds k to dq, and with DISTANCE_BIAS sums ds by distance
//     producer       one thread of warpgroup 3, which issues all loads
//     statistics     two more of its warps, a thread to a query, which supply lse and delta = dout . out
//     sender         its last warp, which sends the results
// Barriers
//     tiles          a ring of TILE_BUFFERS: k and v, from the producer, until queries and sender free them
//     steps          a ring of STAGES: q, dout and dropout bits, from the producer to keys and statistics
//     slot_ring      a ring of SLOTS: `out`, from the producer to statistics, until the sender frees it
//     queries_ready  for each slot, that its lse and delta are there
//     dq_done        for each slot, that its finished dq is there
//     ds_ring        one buffer of ds, from keys to queries
//     dk_ring        one buffer of dk, and with it dv, from keys to sender
//     named 1 + g    joins warpgroup g's four warps, before they reuse v and around staging CODES
//
// Constants
//     LONGEST    the longest sequence that it takes
#include "attention/attention_outbox.cuh"

constexpr int KEY_REGISTERS = 200, QUERY_REGISTERS = 72;
constexpr int SLOTS = LONGEST / STEP;
constexpr int MOST_RANKED = 256;

// A step's dq between two tiles. A thread's values of a row are 16-bit multiples of one power of two, which
// makes them 16 times finer than the largest of them in float16. It reads back only what it wrote, which lies
// within its warp's rows of the slot.
struct PartialDq {
    uint4* pieces;
    uchar2& exponents;

    DEVICE PartialDq(StepOperand& slot, uchar2 (&all_exponents)[128])
        : pieces(reinterpret_cast<uint4*>(slot.panels[0][threadIdx.x / 32 % 4 * 16]) + lane_id()),
          exponents(all_exponents[threadIdx.x % 128]) {}

    DEVICE void write(const Accumulator& x) {
        float largest[2] = {};
        UNROLL
        for (int i = 0; i < WIDTH / 2; i++)  // a NaN stays, and spoils the origin
            asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest[row_half(i)]) : "f"(fabsf(x[i])));
        // A little over 2^9, so that rounding cannot carry into a 17th bit.
        u32 top = __float_as_uint(largest[0] * 513) >> 23, bottom = __float_as_uint(largest[1] * 513) >> 23;
        exponents = {u8(top), u8(bottom)};
        UNROLL
        for (int n = 0; n < WIDTH / 16; n++) {
            u32 words[4];
            UNROLL
            for (int j = 0; j < 4; j++) {
                float zero = origin(j % 2 ? bottom : top);
                words[j] = __byte_perm(__float_as_uint(x[8 * n + 2 * j] + zero),
                                       __float_as_uint(x[8 * n + 2 * j + 1] + zero), 0x5410);
            }
            pieces[32 * n] = {words[0], words[1], words[2], words[3]};
        }
    }

    DEVICE void read(Accumulator& x) const {
        uchar2 both = exponents;
        UNROLL
        for (int n = 0; n < WIDTH / 16; n++) {
            uint4 piece = pieces[32 * n];
            u32 words[4] = {piece.x, piece.y, piece.z, piece.w};
            UNROLL
            for (int i = 0; i < 8; i++) {
                float zero = origin(row_half(i) ? both.y : both.x);
                u32 sum = __byte_perm(words[i / 2], __float_as_uint(zero), i % 2 ? 0x7632 : 0x7610);
                x[8 * n + i] = __uint_as_float(sum) - zero;
            }
        }
    }

private:
    // Adding a value to this changes only its low 16 bits.
    static DEVICE float origin(u32 exponent) { return __uint_as_float(exponent << 23 | 0x8000); }
};

struct Memory : KeyMemory {
    SharedGradient ds[1];
    TileOperand dk;
    StepOperand slots[SLOTS];
    StepQueries queries[SLOTS];
    uchar2 exponents[SLOTS][128];
    u8 by_length[MOST_RANKED];
    Ring<SLOTS> slot_ring;
    Ring<1> ds_ring, dk_ring;
    Barrier queries_ready[SLOTS], dq_done[SLOTS];
    float distance_sums[2 * LONGEST / ROWS][ROWS];
    StagedCodes dq_codes;
};

// A head's steps take the slots in turn, from where the head before it ended.
struct Slots {
    u32 taken = 0;

    DEVICE PipelineState<SLOTS> operator[](u32 step) const {
        return {(taken + step) % SLOTS, (taken + step) / SLOTS % 2};
    }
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

    // Calls `visit(tile, slots)`. An empty sequence has one tile, which is empty.
    template <class Visit> DEVICE void for_each_tile(Visit visit) const {
        u32 heads = a.sequences * a.heads.value;
        Slots slots;
        for (u32 dealt = 0, seat = blockIdx.x; dealt + seat < heads;
             dealt += gridDim.x, seat = gridDim.x - 1 - seat) {
            u32 head, rank = a.heads.divide(dealt + seat, head);
            Tile tile(a, ranked ? by_length[rank] : a.sequences - 1 - rank, head);
            do {
                visit(tile, slots);
                tile.index++;
            } while (!tile.empty());
            slots.taken += ceil_div(tile.length, STEP);
        }
    }
};

// For the steps that a tile is the first to meet.
DEVICE void supply_statistics(Memory& m, const Schedule& schedule) {
    u32 own = threadIdx.x - 32 * (PRODUCER_WARP + 1);
    PipelineState<STAGES> stage;

    auto row_product = [&](const StepOperand& out) {
        constexpr int PIECES = WIDTH / 8;
        float sums[2] = {};
#pragma unroll 4
        for (u32 i = 0; i < PIECES; i++) {
            // Both tiles have the same swizzle, so any order will do. This one uses all banks.
            u32 column = (i + own * PIECES / 8) % PIECES * 8;
            auto x = load<8>(out.panels[0][own] + column),
                 y = load<8>(m.dout[stage.index].panels[0][own] + column);
            UNROLL
            for (int j = 0; j < 8; j++) sums[j % 2] = fmaf(x[j], y[j], sums[j % 2]);
        }
        return sums[0] + sums[1];
    };

    schedule.for_each_tile([&](const Tile& tile, Slots slots) {
#pragma unroll 1
        for (int step = tile.first_query_step(); step < tile.query_steps(); step++, stage.advance()) {
            if (tile.met_before(step)) continue;
            int query = step * STEP + own;
            float lse = query < tile.length ? *tile.lse(query) : INFINITE;
            auto slot = slots[step];
            m.slot_ring.wait(slot);  // first, since only then is it this step's turn at the stage
            m.rings.steps.wait(stage);
            float delta = row_product(m.slots[slot.index]) * fast_reciprocal(dropout_scale(tile.a));
            Queries& queries = m.queries[slot.index][own / 16];
            Queries::of(queries.lse, own % 16) = lse;
            Queries::of(queries.delta, own % 16) = delta;
            m.queries_ready[slot.index].arrive();
        }
    });
}

DEVICE void multiply_keys(Memory& m, const Schedule& schedule, const Gradients& g) {
    KeyPipeline<Memory> keys{m};
    Handover<Memory, 1> handover(m);
    PipelineState<1> dk_stage;
    schedule.for_each_tile([&](const Tile& tile, Slots slots) {
        tile.clear_spare_slot(g);
        if (tile.empty()) return;
        TurnBack turn_back(tile, g);
        Accumulator dk = {}, dv = {};
        keys.multiply(dk, dv, tile, handover, [&](int step) {
            auto slot = slots[step];
            if (!tile.met_before(step)) m.queries_ready[slot.index].wait(slot.parity);
            return m.queries[slot.index];
        });
        turn_back(dk);
        FinishedRows key_rows(dk, SCALE * dropout_scale(tile.a)), value_rows(dv, dropout_scale(tile.a));
        if (BIAS_SUMS) clear_past_end(value_rows.packed, tile);

        m.dk_ring.wait_until_free(dk_stage);
        if (BIAS_SUMS || !CODES) value_rows.put(m.v[keys.buffer.index], 16 * tile.warp);
        if (CODES)
            store_key_codes(dk, dv, tile, g, m.writer, m.dk);
        else
            key_rows.put(m.dk, 16 * tile.warp);
        fence_async();
        m.dk_ring.full[0].arrive();
        dk_stage.advance();
        keys.buffer.advance();
    });
}

DEVICE void multiply_queries(Memory& m, const Schedule& schedule, const Gradients& g, float* distance_partial,
                             int max_length) {
    DistanceSums by_distance{m};
    PipelineState<TILE_BUFFERS> buffer;
    PipelineState<1> ds_stage;

    // A step of queries is half of a tile of them.
    auto finish = [&](Accumulator& dq, Tile rows, int step, u32 slot) {
        rows.index = step / 2;
        rows.warp = step % 2 * 4 + rows.warp % 4;
        TurnBack turn_back(rows, g);
        turn_back(dq);
        __syncwarp();  // all lanes have read their partial dq
        if (BIAS_SUMS || !CODES)
            FinishedRows(dq, SCALE * dropout_scale(rows.a)).put(m.slots[slot], rows.warp % 4 * 16);
        fence_async();
        m.dq_done[slot].arrive();
        if (CODES) store_query_codes(dq, rows, g, m.writer, m.dq_codes);
        if (step % 2 == 0 && step + 1 == rows.query_steps()) {
            rows.warp += 4;
            rows.clear_column_sums(g, rows.index, QUERY);
        }
    };

    auto multiply = [&](const Tile& tile, Slots slots) {
        m.rings.tiles.wait(buffer);
#pragma unroll 1
        for (int step = tile.first_query_step(); step < tile.query_steps(); step++, ds_stage.advance()) {
            u32 slot = slots[step].index;
            PartialDq partial(m.slots[slot], m.exponents[slot]);
            Accumulator dq = {};
            if (tile.met_before(step)) partial.read(dq);
            m.ds_ring.wait(ds_stage);
            multiply_by_keys(dq, m.ds[0], m.k[buffer.index], true);
            if (DISTANCE_BIAS) by_distance.add(tile, step);
            m.ds_ring.release(0);
            if (tile.meets_last(step))
                finish(dq, tile, step, slot);
            else
                partial.write(dq);
        }
        m.rings.tiles.release(buffer.index);
        buffer.advance();
    };

    schedule.for_each_tile([&](const Tile& tile, Slots slots) {
        if (DISTANCE_BIAS && tile.index == 0) by_distance.clear();
        if (!tile.empty()) multiply(tile, slots);
        if (DISTANCE_BIAS && tile.first_row() + ROWS >= tile.length)
            by_distance.store(tile, distance_partial, max_length);
    });
}

DEVICE void send_results(Memory& m, const Schedule& schedule, const Outbox& outbox) {
    PipelineState<TILE_BUFFERS> buffer;
    PipelineState<1> dk_stage;
    schedule.for_each_tile([&](const Tile& tile, Slots slots) {
        if (tile.empty()) return;
#pragma unroll 1
        for (int step = tile.first_query_step(); step < tile.query_steps() && tile.meets_last(step); step++) {
            auto slot = slots[step];
            m.dq_done[slot.index].wait(slot.parity);
            outbox.send(tile, QUERY, step, m.slots[slot.index], 0);
            outbox.await_sent();
            m.slot_ring.release(slot.index);
        }
        m.dk_ring.wait(dk_stage);
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            outbox.send(tile, KEY, 2 * tile.index + half, m.dk, STEP * half);
            outbox.send(tile, VALUE, 2 * tile.index + half, m.v[buffer.index], STEP * half);
        }
        outbox.await_sent();
        m.dk_ring.release(0);
        dk_stage.advance();
        m.rings.tiles.release(buffer.index);
        buffer.advance();
    });
}

DEVICE void produce(Memory& m, const Schedule& schedule, const TensorMap& qkv_tiles,
                    const TensorMap& qkv_steps, const TensorMap& out_steps, const TensorMap& dout_steps) {
    KeyPipeline<Memory> keys{m};
    schedule.for_each_tile([&](const Tile& tile, Slots slots) {
        Eviction query_eviction = tile.first_row() + ROWS < tile.length ? EVICT_NORMAL : EVICT_FIRST;
        keys.load(
            tile, qkv_tiles, qkv_steps, dout_steps, query_eviction, 0, [&](const Tile&, int step, Barrier&) {
                if (tile.met_before(step)) return;
                auto slot = slots[step];
                load_head(m.slots[slot.index], out_steps, m.slot_ring.acquire(slot, sizeof(StepOperand)),
                          tile, QUERY, step * STEP, EVICT_FIRST);
            });
    });
}

KERNEL __launch_bounds__(JOINT_THREADS, 1) attention_joint_hopper(
    const __grid_constant__ TensorMap qkv_tiles, const __grid_constant__ TensorMap qkv_steps,
    const __grid_constant__ TensorMap out_steps, const __grid_constant__ TensorMap dout_steps,
    const __grid_constant__ TensorMap dqkv_steps, const __grid_constant__ Attention a,
    const __grid_constant__ Gradients g, int uneven, float* distance_partial, int max_length, int again) {
    Memory& m = shared_memory<Memory>();
    if (CODES && !GradientCodes::begin(m.writer, a, g, again, true)) return;
    if (threadIdx.x == 0) {
        prefetch_map(qkv_tiles);
        prefetch_map(qkv_steps);
        prefetch_map(out_steps);
        prefetch_map(dout_steps);
        m.rings.init(128 + 32);
        m.slot_ring.init(32);
        m.ds_ring.init(128, 32 * WARPS);
        m.dk_ring.init(32, 32 * WARPS);
        for (Barrier& barrier : m.queries_ready) barrier.init(STEP);
        for (Barrier& barrier : m.dq_done) barrier.init(128);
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
        multiply_queries(m, schedule, g, distance_partial, max_length);
    } else {
        shrink_registers<512 - 2 * KEY_REGISTERS - QUERY_REGISTERS>();
        if (warp == PRODUCER_WARP + 3)
            send_results(m, schedule, {dqkv_steps, g});
        else if (warp != PRODUCER_WARP)
            supply_statistics(m, schedule);
        else if (elect_one())
            produce(m, schedule, qkv_tiles, qkv_steps, out_steps, dout_steps);
    }
}
