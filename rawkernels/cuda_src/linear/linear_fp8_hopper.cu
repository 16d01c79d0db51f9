// An FP8 product whose epilogue applies the activation or its slope, and writes the next products' operands.
//
//                 out, in FP8
//     forward     value(x weightᵀ + bias)                 which also stores its slopes, as bytes
//     BACKWARD    (x weight) * slope, and column sums     which loads them
//
// Its roles and barriers are those of linear_codes.cuh, and:
//     arrived    that of a consumer's first warp: the slopes of its tile
//
// Constants
//     SECOND_OUTPUT    whether the slopes are stored
#include "linear/activation.cuh"
#include "linear/linear_codes.cuh"
#include "linear/slope_bytes.cuh"

static_assert(!PAIRED);

using SlopeTile = SharedTile<TILE_M, TILE_N / 2>;

// Slopes lie as codes do.
struct Staging {
    CodePanels out;
    Panel slope_panels[BACKWARD ? PANELS : 1];

    DEVICE SlopeTile& slope_tile() { return reinterpret_cast<SlopeTile&>(slope_panels); }
};

struct Results {
    TensorMap slopes;
    CodeMaps maps;
    float* partial;
    Fp8 out;
};

struct Epilogue : CodeEpilogue {
    const Product& p;
    const Results& results;
    Staging& staging;
    Barrier& arrived;
    u32 parity = 0;

    // The last tile's slopes were read before its last panel was full.
    DEVICE void prepare(int tile_row, int tile_column) {
        row = tile_row;
        column = tile_column;
        if (BACKWARD && warp_in_consumer == 0 && elect_one()) {
            arrived.expect(sizeof(SlopeTile));
            load_box(&staging.slope_tile(), results.slopes, arrived, column / 2, row);
        }
    }

    DEVICE void run(Accumulators& sums) {
        float column_sums[2] = {};
        if (BACKWARD) arrived.wait(parity);
        parity ^= 1;
#pragma unroll 1
        for (int i = 0; i < SUBTILES; i++) {
            Words codes, slopes;
            if constexpr (BACKWARD)
                apply_slopes(sums[0], i, codes, column_sums);
            else
                apply_activation(sums[0], codes, slopes);
            await_panels(codes, i);
            stage(staging.out, codes, i);
            if (SECOND_OUTPUT) stage_rows(staging.slope_panels[0], slopes, i);
            if (ends_panel(i)) {
                send([&] {
                    store(results.maps, staging.out, i);
                    if (SECOND_OUTPUT)
                        store_box(results.slopes, staging.slope_panels, panel_column(i) / 2, row);
                });
                if (BACKWARD) flush_column_sums(column_sums, results.partial, p, row, panel_column(i));
            }
            bring_next_subtile(sums, i);
        }
        end_tile();
    }

private:
    DEVICE void apply_activation(const float* x, Words& codes, Words& slopes) {
        UNROLL
        for (int word = 0; word < 8; word++) {
            Activated a[4];
            UNROLL
            for (int j = 0; j < 4; j++) a[j] = activate(x[element_of(word, j)]);
            encode({a[0].value, a[1].value, a[2].value, a[3].value}, codes, word);
            slopes[word] = pack_slopes(a[0].slope, a[1].slope, a[2].slope, a[3].slope);
        }
    }

    DEVICE void apply_slopes(const float* x, int i, Words& codes, float (&column_sums)[2]) {
        Words slopes;
        UNROLL
        for (int half = 0; half < 2; half++) {
            int pairs = i / HALVES * 32 + 16 * half;
            load_matrices(slopes + 4 * half, staging.slope_tile().fragment_address(row_in_tile(i), pairs));
        }
        float columns[8];
        UNROLL
        for (int word = 0; word < 8; word++) {
            float d[4];
            UNROLL
            for (int j = 0; j < 4; j++) {
                d[j] = x[element_of(word, j)] * unpack_slope(slopes[word], j);
                float& sum = columns[word / 2 % 2 * 4 + j % 2 * 2 + j / 2];
                sum = word % 2 ? sum + d[j] : d[j];
            }
            encode(d, codes, word);
            if (word % 4 == 3) column_sums[word / 4] += sum_over_rows(columns);
        }
    }
};

KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    linear_fp8_hopper(const __grid_constant__ Product p, const __grid_constant__ Results results, int again) {
    auto prefetch_maps = [&] {
        if (BACKWARD || SECOND_OUTPUT) prefetch_map(results.slopes);
        results.maps.prefetch();
    };
    run_with_codes<Staging>(p, results.out, again, prefetch_maps,
                            [&](auto base, Staging& staging, auto arrived) {
                                return Epilogue{base, p, results, staging, arrived[0][0]};
                            });
}
