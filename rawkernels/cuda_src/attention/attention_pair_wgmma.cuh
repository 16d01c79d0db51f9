// A pair's products on wgmma, for a block of one warpgroup. See attention_pair.cuh.
//
// Shared memory sets the pace, so all that is shifted passes through it in 16 bits, and only one side of each
// passage moves single values: the other is stmatrix, or wgmma itself. Two or three blocks share a
// multiprocessor, and hide each other's waits. Lanes are opaque, or their addresses would fill the registers.
//
// Constants
//     FORWARD_ONLY    whether the memory for gradients is left out
#pragma once
#include "attention/attention_pair_operands.cuh"
#include "common/wgmma.cuh"

static_assert(DISTANCE_QK && RESIDENT && WIDTH == 64 && sizeof(T) == 2);

using Square = SharedTile<SIDE, SIDE>;
using WholeBand = SharedTile<2 * SIDE, WIDTH>;
using Packed = u32[SCORES / 2];

// A `SharedMatrix` with rows of 128 bytes is permuted just as the copy engine would.
DEVICE const Square& as_tile(const Rows& rows) { return reinterpret_cast<const Square&>(rows.shared); }
DEVICE const WholeBand& as_tile(const Band& band) { return *reinterpret_cast<const WholeBand*>(band.halves); }

// Where a row of the band lies in that tile, whose halves are swapped on odd diagonals; and the reverse.
DEVICE int swap_halves(const Band& band, int row) { return row ^ (band.diagonal & 1) * SIDE; }

// One side's products with the rows of a band that each of its warps reaches. In this order, neither the
// stores nor the shifted loads have a bank conflict.
struct Terms {
    T values[SIDE / 8][REACH][8];  // [row / 8][row of the band, less the first reached][row % 8]

    template <Third side> DEVICE void store(const float (&x)[SIDE], const Band& band) {
        int first_reached = side == QUERY ? 16 * warp_id() : SIDE - 16 - 16 * warp_id();
        u32 own =
            shared_address(values[2 * warp_id() + lane_id() / 8 % 2][lane_id() / 16 * 8 + lane_id() % 8]);
        UNROLL
        for (int column = 0; column < 2 * SIDE; column += 16) {
            u32 row = swap_halves(band, column) - first_reached, packed[4];
            UNROLL
            for (int i = 0; i < 4; i++) packed[i] = pack<T>(x[column / 2 + 2 * i], x[column / 2 + 2 * i + 1]);
            if (row < REACH) store_matrices_transposed(own + row * u32(sizeof(values[0][0])), packed);
        }
    }

    // Calls `take` with elements n and n + 1 of a fragment whose rows are queries, whichever side was stored.
    template <Third side, class Take> DEVICE void read(Take take) const {
        int lane = opaque(lane_id()), i = lane / 4, j = lane % 4 * 2;
        const T* own = side == QUERY ? &values[first_of_warp() / 8][SIDE - 1 + i - j][i]
                                     : &values[0][15 + first_of_warp() + i - j][j];
        auto term = [&](int n) {
            int down = 8 * row_half(n), across = column_offset(n);
            return side == QUERY ? own[(down / 8 * REACH + down - across) * 8]
                                 : own[(across / 8 * REACH + down - across % 16) * 8 + across % 8];
        };
        UNROLL
        for (int n = 0; n < SCORES; n += 2) take(n, term(n), term(n + 1));
    }
};

// ds as a left operand, with one side traded for the rows of a band. Cells that have no score stay zero. It
// is not swizzled, so that a thread's addresses differ by constants.
template <int HEIGHT, int COLUMNS> struct Shifted {
    static constexpr bool BAND_DOWN = HEIGHT > SIDE;

    u16 values[COLUMNS / 8][HEIGHT][8];

    DEVICE u64 descriptor(int row, int column) const {
        constexpr u32 NEXT_8_ROWS = 8 * sizeof(values[0][0]), NEXT_8_COLUMNS = sizeof(values[0]);
        u32 start = (shared_address(this) & 0x3ffff) / 16 + offset(row, column) / 8;
        return u64(NEXT_8_ROWS / 16) << 32 | (start + (NEXT_8_COLUMNS / 16 << 16));
    }

    // `side` is the one that stays.
    template <Third side> DEVICE void store(const Packed& ds) {
        int lane = opaque(lane_id());
        UNROLL
        for (int odd = 0; odd < 2; odd++) {
            int i = first_of_warp() + lane / 4, j = lane % 4 * 2 + odd;
            u16* own = &values[0][0][0] + place<side>(i, j, SIDE - 1);
            UNROLL
            for (int n = 0; n < SCORES / 2; n++)
                own[place<side>(n % 2 * 8, n / 2 * 8, 0)] = ds[n] >> 16 * odd;
        }
    }

private:
    static DEVICE int offset(int row, int column) {
        return ((column >> 3) * HEIGHT + row) * 8 + (column & 7);
    }

    template <Third side> static DEVICE int place(int i, int j, int middle) {
        int kept = side == QUERY ? i : j, in_band = middle + i - j;
        return BAND_DOWN ? offset(in_band, kept) : offset(kept, in_band);
    }
};

// A kernel uses one of the members.
union GradientMemory {
    struct {
        Shifted<SIDE, 2 * SIDE> by_band;
        Square p, ds;  // transposed
    } rows;
    Shifted<2 * SIDE, SIDE> bands[2];  // by the side that stays
};

struct PairMemory : OperandMemory {
    Terms terms;
#if !FORWARD_ONLY
    GradientMemory gradients;
#endif

    static DEVICE PairMemory& open() {
        PairMemory& memory = shared_memory<PairMemory>();
#if !FORWARD_ONLY
        UNROLL
        for (int i = 0; i < sizeof(GradientMemory) / 16; i += THREADS)
            reinterpret_cast<uint4*>(&memory.gradients)[i + threadIdx.x] = {};
#endif
        return memory;
    }
};

// Starts out = left rightᵀ as a group of its own.
template <int N, class Right> DEVICE void start_dots(float (&out)[N], const Rows& left, const Right& right) {
    begin_products();
    UNROLL
    for (int k = 0; k < HEAD; k += 16)
        wgmma<K_CONTIGUOUS>(out, as_tile(left).descriptor(0, k), as_tile(right).descriptor(0, k), k);
    commit_products();
}

// These three queue out += left right.
DEVICE void queue_product(Accumulator& out, const Packed& left, const Rows& right) {
    UNROLL
    for (int k = 0; k < SIDE; k += 16)
        wgmma<N_CONTIGUOUS>(out, left + k / 4, as_tile(right).descriptor(k, 0), true);
}

template <class Left>
DEVICE void queue_product(Accumulator& out, const Left& left, int row, const Rows& right) {
    UNROLL
    for (int k = 0; k < SIDE; k += 16)
        wgmma<N_CONTIGUOUS>(out, left.descriptor(row, k), as_tile(right).descriptor(k, 0), true);
}

DEVICE void queue_product(Accumulator& out, const Shifted<SIDE, 2 * SIDE>& left, const Band& right) {
    UNROLL
    for (int k = 0; k < 2 * SIDE; k += 16)
        wgmma<N_CONTIGUOUS>(out, left.descriptor(0, k), as_tile(right).descriptor(swap_halves(right, k), 0),
                            true);
}

// Runs the products that `queue` adds to these accumulators, to their end.
template <class Queue, class... Sums> DEVICE void accumulate(Queue queue, Sums&... sums) {
    (fence_operand(sums), ...);
    begin_products();
    queue();
    commit_products();
    await_products<0>();
    (fence_operand(sums), ...);
}

DEVICE void publish_operands() {
    fence_async();
    __syncthreads();
}

struct PairProducts : PairOperands {
    PairMemory& memory;

    DEVICE PairProducts(PairMemory& memory, Bands& bands, const Inputs& inputs, const Tile& head)
        : PairOperands(memory, bands, inputs, head), memory(memory) {}

    static DEVICE void await_operands() {
        await_copies();
        fence_async();
    }

    DEVICE void set_scores(Scores (&s)[1]) {
        float terms[SIDE];
        start_dots(terms, k, bands.q);
        await_products<0>();
        fence_operand(terms);
        memory.terms.store<KEY>(terms, bands.q);
        start_dots(terms, q, bands.k);
        __syncthreads();
        Packed of_keys;  // there are no registers for the scores yet
        memory.terms.read<KEY>(
            [&](int n, T first, T second) { of_keys[n / 2] = first.bits | u32(second.bits) << 16; });
        fence_operand(of_keys);
        __syncthreads();
        await_products<0>();
        fence_operand(terms);
        memory.terms.store<QUERY>(terms, bands.k);
        start_dots(s[0], q, k);
        __syncwarp();  // each warp reads only its own queries' terms
        Scores both;
        memory.terms.read<QUERY>([&](int n, T first, T second) {
            both[n] = first + unpack<T>(of_keys[n / 2]).x;
            both[n + 1] = second + unpack<T>(of_keys[n / 2]).y;
        });
        await_products<0>();
        fence_operand(s[0]);
        UNROLL
        for (int n = 0; n < SCORES; n++) s[0][n] += both[n];
    }

    template <class Work> DEVICE void set_dp(Scores (&dp)[1], Work meanwhile) {
        start_dots(dp[0], dout, v);
        meanwhile();
        await_products<0>();
        fence_operand(dp[0]);
    }

    DEVICE void add_context(Accumulator (&context)[1], const Scores& p) {
        Packed packed;
        pack_fragment(p, packed);
        accumulate([&] { queue_product(context[0], packed, v); }, context[0], packed);
    }

#if !FORWARD_ONLY
    DEVICE void add_dq(Accumulator (&dq)[1], const Scores& ds) {
        auto& by_band = memory.gradients.rows.by_band;
        Packed packed;
        pack_fragment(ds, packed);
        by_band.store<QUERY>(packed);
        publish_operands();
        auto queue = [&] {
            queue_product(dq[0], packed, k);
            queue_product(dq[0], by_band, bands.k);
        };
        accumulate(queue, dq[0], packed);
    }

    DEVICE void add_dkv(Accumulator (&dk)[1], Accumulator (&dv)[1], const Scores& p, const Scores& ds) {
        auto& m = memory.gradients.rows;
        Packed packed_p, packed_ds;
        pack_fragment(p, packed_p);
        pack_fragment(ds, packed_ds);
        UNROLL
        for (int key = 0; key < SIDE; key += 16) {
            store_matrices_transposed(m.p.transposed_address(key, first_of_warp()), packed_p + key / 4);
            store_matrices_transposed(m.ds.transposed_address(key, first_of_warp()), packed_ds + key / 4);
        }
        m.by_band.store<KEY>(packed_ds);
        publish_operands();
        auto queue = [&] {
            queue_product(dv[0], m.p, 0, dout);
            queue_product(dk[0], m.ds, 0, q);
            queue_product(dk[0], m.by_band, bands.q);
        };
        accumulate(queue, dk[0], dv[0]);
    }

    DEVICE void add_bands(BandAccumulators& sums, const Scores& ds) {
        auto& shifted = memory.gradients.bands;
        Packed packed;
        pack_fragment(ds, packed);
        shifted[QUERY].store<QUERY>(packed);
        shifted[KEY].store<KEY>(packed);
        publish_operands();
        auto queue = [&] {
            UNROLL
            for (int half = 0; half < 2; half++) {
                queue_product(sums[QUERY][half][0], shifted[KEY], half * SIDE, k);
                queue_product(sums[KEY][half][0], shifted[QUERY], half * SIDE, q);
            }
        };
        accumulate(queue, sums[0][0][0], sums[0][1][0], sums[1][0][0], sums[1][1][0]);
    }
#endif
};
