// out = LayerNorm(x), as FP8 codes, their transpose and their maximum. `values` and `stats` may be null.
//
// A block takes a band of rows at a time, from last to first as in add_norm.cu.
#include "rows/row_codes.cuh"

static_assert(TEAM == 32);  // so that no barrier stands between one row and the next

KERNEL __launch_bounds__(THREADS, CHUNKS <= 3 ? 4 : 3)
    norm_fp8(const T* x, const T* gain, const T* shift, float eps, T* values, float2* stats, int rows,
             const __grid_constant__ Fp8 out, int again) {
    RowCodes<false> codes;
    if (!codes.quantizer.begin(out, again, blockIdx.x == 0 && threadIdx.x == 0)) return;
    int counted = counted_rows(out, rows);

    for (int top = (ceil_div(rows, BAND) - 1 - blockIdx.x) * BAND; top >= 0; top -= gridDim.x * BAND) {
#pragma unroll 1
        for (int row = top + team_id(); row < top + BAND; row += TEAMS) {
            Row y = {};
            if (row < rows) {
                Chunk xs[CHUNKS];
                FOR_CHUNKS (c) xs[c] = load_chunk_once(x, row, c);
                FOR_CHUNKS (c)
                    FOR_VECTOR (i) y[c][i] = xs[c][i];
                float2 moments = centre(y, eps);
                FOR_CHUNKS (c) {  // `layer_norm` would hold all gains and shifts, for which there is no room
                    Chunk gains = load_chunk(gain, 0, c), shifts = SHIFT ? load_chunk(shift, 0, c) : Chunk{};
                    FOR_VECTOR (i) y[c][i] = y[c][i] * moments.y * gains[i] + shifts[i];
                    if (values) store_chunk(values, row, c, y[c], false);
                }
                if (stats && lane_id() == 0) stats[row] = moments;
            }
            FOR_CHUNKS (c) codes.put(y[c], row, c, row < counted);
        }
        codes.store(out, top, rows);
    }
    if (!again) leave_maximum(out, blockIdx.x, codes.largest);
}
