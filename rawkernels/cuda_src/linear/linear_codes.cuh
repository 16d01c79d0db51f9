// What the epilogues share that write the next products' operands in FP8.
//
// A warp's rows are only 16 bytes of a transpose, so a consumer's four warps fill panels of 64 columns
// together, and store them at once. Beside the barriers of linear_pipeline.cuh:
//     named 3 + c    consumer c's panels are free, and then full
//
// Constants
//     CODES         whether the codes of the result are stored
//     TRANSPOSED    whether their transpose is
#pragma once
#include "common/fp8.cuh"
#include "linear/linear_subtiles.cuh"

static_assert(FP8 && TILE_M == 128 && TILE_N == 128);

// The copy engine and stmatrix take bytes for 16-bit values, two at a time.
using Panel = SharedTile<TILE_M, 32>;
using TransposedPanel = SharedTile<64, TILE_M / 2>;

struct CodePanels {
    Panel codes;
    TransposedPanel transposed;
};

struct CodeMaps {
    TensorMap codes;
    TensorMap transposed;

    DEVICE void prefetch() const {
        if (CODES) prefetch_map(codes);
        if (TRANSPOSED) prefetch_map(transposed);
    }
};

// A thread's bytes of a subtile. Word 2g + r has its four of group g in row r.
using Words = u32[8];

// The element of a fragment that is byte `i` of such a word.
constexpr DEVICE int element_of(int word, int i) { return word / 2 * 8 + word % 2 * 2 + i % 2 * 4 + i / 2; }

// An epilogue inherits this. `i` numbers a subtile.
struct CodeEpilogue {
    Quantizer<BACKWARD> quantizer;
    SchedulingFence& scheduling_fence;
    float* maximum;  // this warp's; null in the second launch
    int consumer, warp_in_consumer;
    int counted, row, column;
    float largest = 0, of_rows[2] = {};

    DEVICE int row_in_tile(int i) const { return i % HALVES * 64 + warp_in_consumer * 16; }
    DEVICE int panel_column(int i) const { return column + i / HALVES * 64; }
    static DEVICE bool ends_panel(int i) { return i % HALVES == HALVES - 1; }

    DEVICE void encode(const float (&x)[4], Words& codes, int word) {
        UNROLL
        for (int j = 0; j < 4; j++) of_rows[word % 2] = fmaxf(of_rows[word % 2], fabsf(x[j]));
        codes[word] = quantizer.encode(x[0], x[1], x[2], x[3]);
    }

    // Between encoding a subtile and staging it.
    DEVICE void await_panels(Words& codes, int i) {
        UNROLL
        for (int r = 0; r < 2; r++) {
            if (row + row_in_tile(i) + fragment_row() + 8 * r < counted) largest = fmaxf(largest, of_rows[r]);
            of_rows[r] = 0;
        }
        fence_operand(codes);
        scheduling_fence.pass();
        if (i % HALVES == 0) {
            await_stores<0>();
            sync_consumer();
        }
    }

    DEVICE void stage_rows(Panel& panel, const Words& words, int i) const {
        UNROLL
        for (int half = 0; half < 2; half++)
            store_matrices(panel.fragment_address(row_in_tile(i), 16 * half), words + 4 * half);
    }

    // Word n gets two columns of the eight from 8n on, each as the pair of this thread's two rows.
    DEVICE void stage_columns(TransposedPanel& panel, const Words& codes, int i) const {
        Words words;
        UNROLL
        for (int n = 0; n < 8; n++)
            words[n] = __byte_perm(codes[n & 6], codes[n | 1], n % 2 ? 0x7351 : 0x6240);
        UNROLL
        for (int n = 0; n < 8; n += 4)
            store_matrices_transposed(panel.address(8 * n, 0, lane_id(), row_in_tile(i) / 2), words + n);
    }

    DEVICE void stage(CodePanels& panels, const Words& codes, int i) const {
        if (CODES) stage_rows(panels.codes, codes, i);
        if (TRANSPOSED) stage_columns(panels.transposed, codes, i);
    }

    // Once the panels are full, one thread calls `store_all()`.
    template <class Store> DEVICE void send(Store store_all) const {
        fence_async();
        sync_consumer();
        if (warp_in_consumer == 0 && elect_one()) {
            store_all();
            commit_stores();
        }
    }

    DEVICE void store(const CodeMaps& maps, const CodePanels& panels, int i) const {
        if (CODES) store_box(maps.codes, &panels.codes, panel_column(i) / 2, row);
        if (TRANSPOSED) store_box(maps.transposed, &panels.transposed, row / 2, panel_column(i));
    }

    DEVICE void end_tile() {
        largest = warp_max(largest);
        if (maximum && lane_id() == 0) *maximum = largest;
    }

private:
    DEVICE void sync_consumer() const { sync_named(3 + consumer, 128); }
};

template <class Staging> struct StagedMemory {
    Staging staging[2];         // for each consumer
    Memory<float[4]> pipeline;  // in place of subtiles, room to join the block's maxima
};

// `run_roles` for either launch. `epilogue_of(base, staging, arrived)` gets its consumer's of the last two.
template <class Staging, class Prefetch, class Make>
DEVICE void run_with_codes(const Product& p, const Fp8& out, bool again, Prefetch prefetch_maps,
                           Make epilogue_of) {
    auto& shared = shared_memory<StagedMemory<Staging>>();
    auto& m = shared.pipeline;
    bool leader = blockIdx.x == 0 && threadIdx.x == 0;
    Quantizer<BACKWARD> quantizer;
    if (again && !quantizer.needs_new_scale(out, leader, reinterpret_cast<float (&)[32]>(m.subtiles))) return;
    run_roles(m, p, prefetch_maps, [&](int warp) {
        float* maximum = again ? nullptr : out.maxima + blockIdx.x * WARPS + warp;
        if (!again) quantizer.try_last_scale(out, leader);
        if (!again && lane_id() == 0) *maximum = 0;  // a consumer may get no tile
        CodeEpilogue base{quantizer, m.scheduling_fence, maximum,
                          warp / 4,  warp % 4,           counted_rows(out, p.rows)};
        return epilogue_of(base, shared.staging[warp / 4], m.arrived + warp / 4 * 4);
    });
}
