// An FP8 product whose epilogue applies the activation or its slope, and writes the next products' operands.
//
//                 out, in FP8
//     forward     value(x weightᵀ + bias)                 which also stores its slopes, as bytes
//     BACKWARD    (x weight) * slope, and column sums     which loads them
//
// Its roles and barriers are those of linear_pipeline.cuh. A warp's rows are only 16 bytes of a transpose,
// so a consumer's four warps fill a panel of 64 columns together, and store it at once.
//     named 3 + c    consumer c's panels are free, and then full
//     arrived        that of a consumer's first warp: the slopes of its tile
//
// Constants
//     CODES            whether the codes of `out` are stored
//     TRANSPOSED       whether their transpose is
//     SECOND_OUTPUT    whether the slopes are
#include "common/fp8.cuh"
#include "linear/activation.cuh"
#include "linear/linear_pipeline.cuh"
#include "linear/slope_bytes.cuh"

static_assert(FP8 && !PAIRED && TILE_M == 128 && TILE_N == 128);
constexpr int SUBTILES = HALVES * PANELS;  // of 16 x 64 values, in a warp's share of a tile

// The copy engine and stmatrix take bytes for 16-bit values, two at a time. Slopes lie as codes do.
using Panel = SharedTile<TILE_M, 32>;
using TransposedPanel = SharedTile<64, TILE_M / 2>;
using SlopeTile = SharedTile<TILE_M, TILE_N / 2>;

// A consumer's.
struct Staging {
    Panel codes;
    TransposedPanel transposed;
    Panel slope_panels[BACKWARD ? PANELS : 1];

    DEVICE SlopeTile& slope_tile() { return reinterpret_cast<SlopeTile&>(slope_panels); }
};

struct Shared {
    Staging staging[2];
    Memory<float[4]> pipeline;  // in place of subtiles, room to join the block's maxima
};

struct Results {
    TensorMap slopes;
    TensorMap codes;
    TensorMap transposed;
    float* partial;  // [four for each row of tiles][columns]
    Fp8 out;
};

// A thread's share of a subtile. Word 2g + r has its four values of group g in row r.
struct Finished {
    u32 codes[8], slopes[8];
    float largest[2] = {};  // in either row
};

// The element of a fragment that is byte `i` of such a word.
constexpr DEVICE int element_of(int word, int i) { return word / 2 * 8 + word % 2 * 2 + i % 2 * 4 + i / 2; }

struct Epilogue {
    const Product& p;
    const Results& results;
    Staging& staging;
    Barrier& arrived;
    SchedulingFence& scheduling_fence;
    Quantizer<BACKWARD> quantizer;
    float* maximum;  // this warp's; null in the second launch
    int consumer, warp_in_consumer;
    int counted, row, column;
    float largest = 0;
    u32 parity = 0;

    DEVICE int row_in_tile(int i) const { return i % HALVES * 64 + warp_in_consumer * 16; }
    DEVICE int panel_column(int i) const { return column + i / HALVES * 64; }

    // The last tile's slopes were read before its last panel was full.
    DEVICE void prepare(int tile_row, int tile_column) {
        row = tile_row;
        column = tile_column;
        if (BACKWARD && warp_in_consumer == 0 && elect_one()) {
            arrived.expect(sizeof(SlopeTile));
            load_box(&staging.slope_tile(), results.slopes, arrived, column / 2, row);
        }
    }

    // A rolled loop, as in linear_hopper.cu.
    DEVICE void run(Accumulators& sums) {
        float column_sums[2] = {};
        if (BACKWARD) arrived.wait(parity);
        parity ^= 1;
#pragma unroll 1
        for (int i = 0; i < SUBTILES; i++) {
            Finished done;
            if constexpr (BACKWARD)
                apply_slopes(sums[0], i, done, column_sums);
            else
                apply_activation(sums[0], done);
            UNROLL
            for (int r = 0; r < 2; r++)
                if (row + row_in_tile(i) + fragment_row() + 8 * r < counted)
                    largest = fmaxf(largest, done.largest[r]);
            fence_operand(done.codes);
            scheduling_fence.pass();
            stage(done, i);
            if (i % HALVES == HALVES - 1) {
                send(panel_column(i));
                if (BACKWARD) flush_column_sums(column_sums, panel_column(i));
            }
            UNROLL
            for (int next = 1; next < SUBTILES; next++)
                if (opaque(next) == i + 1) {
                    __syncwarp();
                    UNROLL
                    for (int j = 0; j < 32; j++) sums[0][j] = sums[next % HALVES][next / HALVES * 32 + j];
                }
        }
        largest = warp_max(largest);
        if (maximum && lane_id() == 0) *maximum = largest;
    }

private:
    DEVICE void encode(const float (&x)[4], int word, Finished& done) const {
        UNROLL
        for (int j = 0; j < 4; j++) done.largest[word % 2] = fmaxf(done.largest[word % 2], fabsf(x[j]));
        done.codes[word] = quantizer.encode(x[0], x[1], x[2], x[3]);
    }

    DEVICE void apply_activation(const float* x, Finished& done) const {
        UNROLL
        for (int word = 0; word < 8; word++) {
            Activated a[4];
            UNROLL
            for (int j = 0; j < 4; j++) a[j] = activate(x[element_of(word, j)]);
            encode({a[0].value, a[1].value, a[2].value, a[3].value}, word, done);
            done.slopes[word] = pack_slopes(a[0].slope, a[1].slope, a[2].slope, a[3].slope);
        }
    }

    DEVICE void apply_slopes(const float* x, int i, Finished& done, float (&column_sums)[2]) const {
        UNROLL
        for (int half = 0; half < 2; half++) {
            int pairs = i / HALVES * 32 + 16 * half;
            load_matrices(done.slopes + 4 * half,
                          staging.slope_tile().fragment_address(row_in_tile(i), pairs));
        }
        float columns[8];
        UNROLL
        for (int word = 0; word < 8; word++) {
            float d[4];
            UNROLL
            for (int j = 0; j < 4; j++) {
                d[j] = x[element_of(word, j)] * unpack_slope(done.slopes[word], j);
                float& sum = columns[word / 2 % 2 * 4 + j % 2 * 2 + j / 2];
                sum = word % 2 ? sum + d[j] : d[j];
            }
            encode(d, word, done);
            if (word % 4 == 3) column_sums[word / 4] += sum_over_rows(columns);
        }
    }

    DEVICE void stage_rows(Panel& panel, const u32* words, int i) const {
        UNROLL
        for (int half = 0; half < 2; half++)
            store_matrices(panel.fragment_address(row_in_tile(i), 16 * half), words + 4 * half);
    }

    // Word n gets two columns of the eight from 8n on, each as the pair of this thread's two rows.
    DEVICE void stage_columns(const u32* codes, int i) const {
        u32 words[8];
        UNROLL
        for (int n = 0; n < 8; n++)
            words[n] = __byte_perm(codes[n & 6], codes[n | 1], n % 2 ? 0x7351 : 0x6240);
        UNROLL
        for (int n = 0; n < 8; n += 4)
            store_matrices_transposed(staging.transposed.address(8 * n, 0, lane_id(), row_in_tile(i) / 2),
                                      words + n);
    }

    DEVICE void stage(const Finished& done, int i) const {
        if (i % HALVES == 0) {
            await_stores<0>();
            sync_consumer();
        }
        if (CODES) stage_rows(staging.codes, done.codes, i);
        if (TRANSPOSED) stage_columns(done.codes, i);
        if (SECOND_OUTPUT) stage_rows(staging.slope_panels[0], done.slopes, i);
    }

    DEVICE void send(int first) const {
        fence_async();
        sync_consumer();
        if (warp_in_consumer == 0 && elect_one()) {
            if (CODES) store_box(results.codes, &staging.codes, first / 2, row);
            if (TRANSPOSED) store_box(results.transposed, &staging.transposed, row / 2, first);
            if (SECOND_OUTPUT) store_box(results.slopes, staging.slope_panels, first / 2, row);
            commit_stores();
        }
    }

    DEVICE void sync_consumer() const { sync_named(3 + consumer, 128); }

    DEVICE void flush_column_sums(float (&sums)[2], int first) const {
        float* partial = results.partial + i64(row / TILE_M * 4 + warp_in_consumer) * p.columns;
        UNROLL
        for (int group = 0; group < 2; group++) {
            if (int at = first + 32 * group + summed_column(); at < p.columns) partial[at] = sums[group];
            sums[group] = 0;
        }
    }
};

KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    linear_fp8_hopper(const __grid_constant__ Product p, const __grid_constant__ Results results, int again) {
    Shared& shared = shared_memory<Shared>();
    auto& m = shared.pipeline;
    bool leader = blockIdx.x == 0 && threadIdx.x == 0;
    Quantizer<BACKWARD> quantizer;
    auto& warps = reinterpret_cast<float (&)[32]>(m.subtiles);
    if (again && !quantizer.needs_new_scale(results.out, leader, warps)) return;
    auto prefetch_maps = [&] {
        if (BACKWARD || SECOND_OUTPUT) prefetch_map(results.slopes);
        if (CODES) prefetch_map(results.codes);
        if (TRANSPOSED) prefetch_map(results.transposed);
    };
    run_roles(m, p, prefetch_maps, [&](int warp) {
        float* maximum = again ? nullptr : results.out.maxima + blockIdx.x * WARPS + warp;
        if (!again) quantizer.try_last_scale(results.out, leader);
        if (!again && lane_id() == 0) *maximum = 0;  // a consumer may get no tile
        int consumer = warp / 4, counted = counted_rows(results.out, p.rows);
        Staging& staging = shared.staging[consumer];
        Barrier& arrived = m.arrived[4 * consumer][0];
        return Epilogue{p,         results, staging,  arrived,  m.scheduling_fence,
                        quantizer, maximum, consumer, warp % 4, counted};
    });
}
