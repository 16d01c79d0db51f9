// dk and dv for a tile of keys, as both attention_dkv.cu and attention_joint.cu compute them. Scores are
// transposed, so that they are the next products' left operands as they lie in the registers.
#pragma once
#include "attention/attention_bias_sums.cuh"

constexpr int PART = 32;  // the queries of a step whose scores the registers hold at once
static_assert(KEY_BLOCK % ROWS == 0 && ROWS % STEP == 0 && STEP % PART == 0);

// What a step needs to know of its queries, beside q and dout.
struct QueryRecords {
    uint4 bits[STEP];  // for the tile's block of keys
    Queries queries[STEP / 16];
};

struct KeyMemory {
    Operands<2>::Memory operands;
    QueryRecords records[2];  // used in turn
};

// Copies the records of a tile's steps, a piece to a thread. It is used as a `Copy` is.
struct RecordsCopy {
    static constexpr int PIECES = sizeof(QueryRecords) / 16;
    static_assert(PIECES <= THREADS);

    const uint4* from;  // this thread's piece of step 0
    bool takes_part;
    uint4 piece;

    DEVICE RecordsCopy(const Tile& tile, const Gradients& g, bool with_queries)
        : from(has_bits() ? reinterpret_cast<const uint4*>(tile.bits(threadIdx.x, tile.first_row()))
                          : reinterpret_cast<const uint4*>(tile.queries(g, 0)) + (threadIdx.x - STEP)),
          takes_part(has_bits() ? DROPOUT : with_queries && threadIdx.x < PIECES) {}

    DEVICE void start(QueryRecords& to, u32 step) {
        if (!takes_part) return;
        const uint4* next = from + step * (has_bits() ? STEP : PIECES - STEP);
        if constexpr (ASYNC_COPIES) {
            copy_async(own(to), next);
        } else {
            piece = *next;
        }
    }

    DEVICE void finish(QueryRecords& to) const {
        if (!ASYNC_COPIES && takes_part) *own(to) = piece;
    }

private:
    static DEVICE bool has_bits() { return threadIdx.x < STEP; }
    static DEVICE uint4* own(QueryRecords& records) {
        return reinterpret_cast<uint4*>(&records) + threadIdx.x;
    }
};

DEVICE Operands<2> key_operands(KeyMemory& memory, const T* qkv, const T* dout, const Tile& tile) {
    return {memory.operands,
            {third_of(qkv, tile, KEY), third_of(qkv, tile, VALUE)},
            {third_of(qkv, tile, QUERY), head_of(dout, tile, tile.hidden())}};
}

// Where registers are short, keeps the compiler from loading a product's operands during the one before.
DEVICE void limit_registers() {
    if (WIDTH == 128 || (MULTIPLIER == SPLIT_TF32 && __CUDA_ARCH__ >= 1000)) __syncwarp();
}

struct KeyTile {
    Accumulator dk[FRAGMENTS] = {}, dv[FRAGMENTS] = {};

    // Adds one step of queries. `share(ds, first)` gets the gradient of each part's scores.
    template <class Share>
    DEVICE void add_step(const Operands<2>& operands, const QueryRecords& records, const Tile& tile, int step,
                         Share share) {
        UNROLL
        for (int first = 0; first < STEP; first += PART) {
            float s[FRAGMENTS][PART / 2], dp[FRAGMENTS][PART / 2];
            Rounded<PART> p[FRAGMENTS], ds[FRAGMENTS];
            QueryColumns<PART> lse, delta;
            u32 bits[PART / 8];

            operands.scores(s, 0, first);
            lse.read(records.queries + first / 16, &Queries::lse);
            UNROLL
            for (int f = 0; f < FRAGMENTS; f++)
                KeyGradient(fragment_of(tile, f)).weights(s[f], lse, step * STEP + first);

            limit_registers();
            operands.scores(dp, 1, first);
            delta.read(records.queries + first / 16, &Queries::delta);
            // Bits are stored by query, so they are transposed too.
            if (DROPOUT) load_matrices_transposed(bits, shared_address(&records.bits[first + lane_id()]));
            UNROLL
            for (int f = 0; f < FRAGMENTS; f++) {
                KeyGradient(fragment_of(tile, f)).gradient(s[f], dp[f], delta, bits);
                p[f].set(s[f]);
                ds[f].set(dp[f]);
            }

            limit_registers();
            share(ds, first);
            operands.accumulate(dv, p, 1, first);
            limit_registers();
            operands.accumulate(dk, ds, 0, first);
        }
    }

    // With BIAS_SUMS a key bias shifts all of a query's scores alike, so its gradient is zero and needs no
    // sums.
    DEVICE void store(const Tile& tile, const Gradients& g, BiasSums<WIDTH>& value_sums) {
        UNROLL
        for (int f = 0; f < FRAGMENTS; f++) {
            Tile rows = fragment_of(tile, f);
            TurnBack turn_back(rows, g);
            turn_back(dk[f]);
            rows.store_gradient(dk[f], SCALE * dropout_scale(tile.a), g, KEY, first_column());
            value_sums.store_and_add(dv[f], dropout_scale(tile.a), rows, g, VALUE, first_column());
        }
    }
};
