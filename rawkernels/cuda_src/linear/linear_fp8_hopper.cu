// An FP8 product whose epilogue applies the activation or its slope, and writes the next products' operands.
//
//                 out, in FP8                            second input     second output
//     forward     value(x weightᵀ + bias)                                 the preactivation
//     BACKWARD    (x weight) * slope, and column sums    preactivation    its value, in FP8 and transposed
//
// Its roles and barriers are those of linear_pipeline.cuh. A warp's rows are only 16 bytes of a transpose,
// so a consumer's four warps fill a panel of 64 columns together, and store it at once.
//     named 3 + c    consumer c's panels are free, and then full
//
// Constants
//     CODES            whether the codes of `out` are stored
//     TRANSPOSED       whether their transpose is
//     SECOND_OUTPUT    whether it is
#include "common/fp8.cuh"
#include "linear/activation.cuh"
#include "linear/linear_pipeline.cuh"

static_assert(FP8 && !PAIRED && TILE_M == 128);
constexpr int SUBTILES = HALVES * PANELS;  // of 16 x 64 values, in a warp's share of a tile

// The copy engine and stmatrix take codes for 16-bit values, two at a time.
using CodePanel = SharedTile<TILE_M, 32>;
using TransposedPanel = SharedTile<64, TILE_M / 2>;
using ValuePanel = SharedTile<TILE_M, 64>;
using Subtile = SharedTile<16, 64>;

// Bytes in which each part lies only if it is needed.
struct alignas(1024) Staging {
    static constexpr int TRANSPOSED_AT = CODES * sizeof(CodePanel);
    static constexpr int SECOND_AT = TRANSPOSED_AT + TRANSPOSED * sizeof(TransposedPanel);
    static constexpr int INCOMING_AT =
        SECOND_AT + SECOND_OUTPUT * (BACKWARD ? sizeof(TransposedPanel) : sizeof(ValuePanel));
    u8 bytes[INCOMING_AT + BACKWARD * 4 * 2 * sizeof(Subtile)];

    DEVICE CodePanel& codes() { return at<CodePanel>(0); }
    DEVICE TransposedPanel& transposed() { return at<TransposedPanel>(TRANSPOSED_AT); }
    DEVICE ValuePanel& preactivation() { return at<ValuePanel>(SECOND_AT); }
    DEVICE TransposedPanel& rebuilt() { return at<TransposedPanel>(SECOND_AT); }
    DEVICE Subtile& incoming(int warp, int i) { return (&at<Subtile>(INCOMING_AT))[2 * warp + i % 2]; }

private:
    template <class Tile> DEVICE Tile& at(int offset) { return *reinterpret_cast<Tile*>(bytes + offset); }
};

struct Shared {
    Staging staging[2];
    Memory<float[4]> pipeline;  // in place of subtiles, room to join the block's maxima
};

struct Results {
    TensorMap preactivation;
    TensorMap codes;
    TensorMap transposed;
    TensorMap rebuilt;
    const float* rebuilt_scale;
    float* partial;  // [four for each row of tiles][columns]
    Fp8 out;
};

// A thread's share of a subtile, on its way to shared memory.
struct Finished {
    u32 codes[8];                   // for each group of columns, in either row
    u32 second[BACKWARD ? 8 : 16];  // transposed codes, or packed values
};

struct Epilogue {
    const Product& p;
    const Results& results;
    Staging& staging;
    Barrier (&arrived)[2];
    SchedulingFence& scheduling_fence;
    Quantizer<BACKWARD> quantizer;
    Quantizer<false> of_rebuilt;
    float* maximum;      // this warp's; null in the second launch
    int consumer, warp;  // of that consumer
    int counted, row, column;
    float largest = 0;

    DEVICE int row_in_tile(int i) const { return i % HALVES * 64 + warp * 16; }
    DEVICE int panel_column(int i) const { return column + i / HALVES * 64; }

    DEVICE void prepare(int tile_row, int tile_column) {
        row = tile_row;
        column = tile_column;
        if (BACKWARD && elect_one()) {
            fetch(0);
            fetch(1);
        }
    }

    // A rolled loop, as in linear_hopper.cu.
    DEVICE void run(Accumulators& sums) {
        float column_sums[2] = {};
#pragma unroll 1
        for (int i = 0; i < SUBTILES; i++) {
            Finished done;
            float of_rows[2] = {};
            if constexpr (BACKWARD)
                apply_slopes(sums[0], i, done, of_rows, column_sums);
            else
                apply_activation(sums[0], done, of_rows);
            UNROLL
            for (int r = 0; r < 2; r++)
                if (row + row_in_tile(i) + fragment_row() + 8 * r < counted)
                    largest = fmaxf(largest, of_rows[r]);
            fence_operand(done.codes);
            scheduling_fence.pass();
            stage(done, i);
            if (BACKWARD && i + 2 < SUBTILES && elect_one()) fetch(i + 2);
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
    // `x` has a thread's eight values of a group of columns.
    DEVICE void encode_group(const float (&x)[8], u32* codes, float (&of_rows)[2]) const {
        UNROLL
        for (int j = 0; j < 8; j++) of_rows[row_half(j)] = fmaxf(of_rows[row_half(j)], fabsf(x[j]));
        codes[0] = quantizer.encode(x[0], x[4], x[1], x[5]);
        codes[1] = quantizer.encode(x[2], x[6], x[3], x[7]);
    }

    // It activates the values as they are stored, so that backward sees the same ones.
    DEVICE void apply_activation(const float* x, Finished& done, float (&of_rows)[2]) const {
        UNROLL
        for (int group = 0; group < 4; group++) {
            float values[8];
            UNROLL
            for (int j = 0; j < 8; j += 2) {
                u32 stored = pack<T>(x[8 * group + j], x[8 * group + j + 1]);
                if constexpr (!BACKWARD) done.second[4 * group + j / 2] = stored;
                values[j] = activate(unpack<T>(stored).x).value;
                values[j + 1] = activate(unpack<T>(stored).y).value;
            }
            encode_group(values, done.codes + 2 * group, of_rows);
        }
    }

    DEVICE void apply_slopes(const float* x, int i, Finished& done, float (&of_rows)[2], float (&sums)[2]) {
        static_assert(SUBTILES == 4);  // so that each tile takes both barriers through both phases
        u32 stored[16];
        arrived[i % 2].wait(i / 2);
        UNROLL
        for (int n = 0; n < 64; n += 16)
            load_matrices(stored + n / 4, staging.incoming(warp, i).fragment_address(0, n));
        if (i + 2 < SUBTILES && elect_one())  // into L2, since its place here is not yet free
            prefetch_box(results.preactivation, panel_column(i + 2), row + row_in_tile(i + 2));

        float columns[8];
        UNROLL
        for (int group = 0; group < 4; group++) {
            float d[8], values[8];
            UNROLL
            for (int j = 0; j < 8; j++) {
                float2 pair = unpack<T>(stored[4 * group + j / 2]);
                Activated a = activate(j % 2 ? pair.y : pair.x);
                d[j] = x[8 * group + j] * a.slope;
                values[j] = a.value;
            }
            encode_group(d, done.codes + 2 * group, of_rows);
            UNROLL
            for (int n = 0; n < 2; n++) {
                const float* v = values + 4 * n;
                done.second[2 * group + n] = of_rebuilt.encode(v[0], v[2], v[1], v[3]);
                columns[group % 2 * 4 + 2 * n] = d[4 * n] + d[4 * n + 2];
                columns[group % 2 * 4 + 2 * n + 1] = d[4 * n + 1] + d[4 * n + 3];
            }
            if (group % 2) sums[group / 2] += sum_over_rows(columns);
        }
    }

    // Word n has two columns of the eight from 8n on, each as the pair of this thread's two rows.
    DEVICE void stage_transposed(TransposedPanel& panel, const u32* words, int i) const {
        UNROLL
        for (int n = 0; n < 8; n += 4)
            store_matrices_transposed(panel.address(8 * n, 0, lane_id(), row_in_tile(i) / 2), words + n);
    }

    DEVICE void stage(const Finished& done, int i) const {
        if (i % HALVES == 0) {
            await_stores<0>();
            sync_consumer();
        }
        if (CODES) {
            UNROLL
            for (int n = 0; n < 2; n++)
                store_matrices(staging.codes().fragment_address(row_in_tile(i), 16 * n), done.codes + 4 * n);
        }
        if (TRANSPOSED) {
            u32 words[8];
            UNROLL
            for (int n = 0; n < 8; n++)
                words[n] = __byte_perm(done.codes[n & 6], done.codes[n | 1], n % 2 ? 0x7351 : 0x6240);
            stage_transposed(staging.transposed(), words, i);
        }
        if constexpr (SECOND_OUTPUT && BACKWARD) stage_transposed(staging.rebuilt(), done.second, i);
        if constexpr (SECOND_OUTPUT && !BACKWARD) {
            UNROLL
            for (int n = 0; n < 64; n += 16)
                store_matrices(staging.preactivation().fragment_address(row_in_tile(i), n),
                               done.second + n / 4);
        }
    }

    DEVICE void send(int first) const {
        fence_async();
        sync_consumer();
        if (warp == 0 && elect_one()) {
            if (CODES) store_box(results.codes, &staging.codes(), first / 2, row);
            if (TRANSPOSED) store_box(results.transposed, &staging.transposed(), row / 2, first);
            if (SECOND_OUTPUT && BACKWARD) store_box(results.rebuilt, &staging.rebuilt(), row / 2, first);
            if (SECOND_OUTPUT && !BACKWARD)
                store_box(results.preactivation, &staging.preactivation(), first, row);
            commit_stores();
        }
    }

    DEVICE void sync_consumer() const { sync_named(3 + consumer, 128); }

    DEVICE void fetch(int i) const {
        arrived[i % 2].expect(sizeof(Subtile));
        load_box(&staging.incoming(warp, i), results.preactivation, arrived[i % 2], panel_column(i),
                 row + row_in_tile(i));
    }

    DEVICE void flush_column_sums(float (&sums)[2], int first) const {
        float* partial = results.partial + i64(row / TILE_M * 4 + warp) * p.columns;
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
        if (BACKWARD || SECOND_OUTPUT) prefetch_map(results.preactivation);
        if (CODES) prefetch_map(results.codes);
        if (TRANSPOSED) prefetch_map(results.transposed);
        if (BACKWARD && SECOND_OUTPUT) prefetch_map(results.rebuilt);
    };
    run_roles(m, p, prefetch_maps, [&](int warp) {
        float* maximum = again ? nullptr : results.out.maxima + blockIdx.x * WARPS + warp;
        if (!again) quantizer.try_last_scale(results.out, leader);
        if (!again && lane_id() == 0) *maximum = 0;  // a consumer may get no tile
        Quantizer<false> of_rebuilt = {BACKWARD && SECOND_OUTPUT ? 1 / *results.rebuilt_scale : 0};
        return Epilogue{p,
                        results,
                        shared.staging[warp / 4],
                        m.arrived[warp],
                        m.scheduling_fence,
                        quantizer,
                        of_rebuilt,
                        maximum,
                        warp / 4,
                        warp % 4,
                        counted_rows(results.out, p.rows)};
    });
}
