// [q, k, v] = x weightᵀ + bias, with the heads of q and k normalized and turned in the product's epilogue.
//
// A tile holds whole heads, so a head's row lies in the registers of four lanes. Its roles and barriers are
// those of linear_pipeline.cuh.
//
// Constants
//     HEAD             the head size
//     NORM             whether heads pass an RMS norm before they turn
//     SECOND_OUTPUT    whether q and k are also stored as they were before that
#include "common/rotary.cuh"
#include "linear/linear_outbox.cuh"

static_assert(!BACKWARD && !PAIRED && TILE_N % HEAD == 0);

using Fragment = float[TILE_N / 2];

struct Results {
    TensorMap out;
    TensorMap unnormed;
    Rotary rotary;
    const T* query_gain;
    const T* key_gain;
    float eps;
    int first_key;  // among the columns
    int first_value;
};

// `x` is a thread's share of one head. Backward reads the values as they are stored, so this does too.
DEVICE void normalize_head(float* x, const T* gain, float eps) {
    float squares[2] = {}, scales[2];
    UNROLL
    for (int i = 0; i < HEAD / 2; i += 2) {
        float2 stored = unpack<T>(pack<T>(x[i], x[i + 1]));
        x[i] = stored.x;
        x[i + 1] = stored.y;
        squares[row_half(i)] += stored.x * stored.x + stored.y * stored.y;
    }
    UNROLL
    for (int r = 0; r < 2; r++) scales[r] = rsqrtf(warp_sum<4>(squares[r]) * (1.f / HEAD) + eps);
    UNROLL
    for (int i = 0; i < HEAD / 2; i++)
        x[i] *= scales[row_half(i)] * load<2>(gain + i / 4 * 8 + fragment_column())[i % 2];
}

struct Epilogue {
    const Product& p;
    const Results& results;
    Outbox outbox;
    int row, column;
    float positions[HALVES][2];

    DEVICE void prepare(int tile_row, int tile_column) {
        row = first_row_of_warp(tile_row);
        column = tile_column;
        UNROLL
        for (int i = 0; i < 2 * HALVES; i++) {
            int token = row + i / 2 * 64 + i % 2 * 8 + fragment_row();
            positions[i / 2][i % 2] = results.rotary.positions[min(token, p.rows - 1)];
        }
    }

    DEVICE void run(Accumulators& sums) {
        int turned = (results.first_value - column) / HEAD;  // heads of q and k, from this tile on
        UNROLL
        for (int h = 0; h < HALVES; h++) {
            if (turned > 0) {
                if (SECOND_OUTPUT) send(sums[h], results.unnormed, h);
                if (NORM) normalize(sums[h], turned);
                turn_fragment<HEAD>(sums[h], positions[h], results.rotary.frequencies, turned);
            }
            send(sums[h], results.out, h);
        }
    }

private:
    DEVICE void normalize(Fragment& x, int heads) const {
        UNROLL
        for (int head = 0; head < TILE_N / HEAD; head++) {
            const T* gain = column + head * HEAD < results.first_key ? results.query_gain : results.key_gain;
            if (head < heads) normalize_head(x + head * HEAD / 2, gain, results.eps);
        }
    }

    DEVICE void send(const Fragment& x, const TensorMap& map, int half) {
        UNROLL
        for (int first = 0; first < TILE_N; first += SUBTILE) {
            Packed packed;
            pack_subtile(x + first / 2, packed);
            outbox.send(packed, map, row + 64 * half, column + first);
        }
    }
};

KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    linear_rotary_hopper(const __grid_constant__ Product p, const __grid_constant__ Results results) {
    auto& m = shared_memory<Memory<Subtile[OUTBOX]>>();
    auto prefetch_maps = [&] {
        prefetch_map(results.out);
        if (SECOND_OUTPUT) prefetch_map(results.unnormed);
    };
    run_roles(m, p, prefetch_maps,
              [&](int warp) { return Epilogue{p, results, {m.subtiles[warp], m.scheduling_fence}}; });
}
