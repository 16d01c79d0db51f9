// dtotal = LayerNorm'(dout) + dskip;  dx = dropout(dtotal);  and the sums for dgain, dshift and dbias
//
// One pass. Blocks stay resident and stride over the rows, so each thread keeps its columns' three
// sums in registers, and loads the next row while it works on this one. Each block leaves one row of
// partial sums for finish_sums.cu. Rows go from last to first, as in add_norm.cu.
// For FP8 a block strides over whole bands of rows.
//
// Constants
//     NORM         whether there is one
//     SKIP         whether dskip is added
//     DROP_DX      whether dx is dropped
//     DROP_DOUT    whether dout is dropped first instead
//     BIAS         whether dbias is summed
//     REBUILT      whether the norm's output is stored again
//     FP8          whether dx is written as codes
//     RESIDENT     blocks on each multiprocessor
#include "rows/row_codes.cuh"

struct Inputs {
    Chunk dout[CHUNKS], total[CHUNKS], dskip[CHUNKS];
    float2 stats;
};

// Adds the teams' sums, in a fixed order, into this block's row of `partial`.
DEVICE void store_partial(const Row& sums, float* partial) {
    __shared__ float teams[TEAMS][TEAM_COLUMNS];
    UNROLL
    for (int c = 0; c < CHUNKS; c++) {
        __syncthreads();
        FOR_VECTOR (i) teams[team_id()][threadIdx.x % TEAM * VECTOR + i] = sums[c][i];
        __syncthreads();
        int first = c * TEAM_COLUMNS;
        for (int i = threadIdx.x; i < min(TEAM_COLUMNS, COLUMNS - first); i += THREADS) {
            float sum = 0;
            UNROLL
            for (int t = 0; t < TEAMS; t++) sum += teams[t][i];
            partial[i64(blockIdx.x) * COLUMNS + first + i] = sum;
        }
    }
}

// With the bits of `layer_norm`.
DEVICE void store_output(const Row& normed, const Chunk (&gains)[CHUNKS], const T* shift, T* out, int row) {
    FOR_CHUNKS (c) {
        Chunk shifts = SHIFT ? load_chunk(shift, 0, c) : Chunk{};
        float values[VECTOR];
        FOR_VECTOR (i) values[i] = fmaf(normed[c][i], gains[c][i], shifts[i]);
        store_chunk(out, row, c, values);
    }
}

KERNEL __launch_bounds__(THREADS, RESIDENT)
    add_norm_backward(const T* dout, const T* total, const float2* stats, const T* gain, const T* shift,
                      const T* dskip, T* rebuilt, T* dtotal, T* dx, float* gain_partial, float* shift_partial,
                      float* bias_partial, int rows, const __grid_constant__ Dropout dropout,
                      const __grid_constant__ Fp8 dx_fp8, int again) {
    if (!FP8) await_previous_kernel();
    RowCodes<true> codes;
    if constexpr (FP8)
        if (!codes.quantizer.begin(dx_fp8, again, blockIdx.x == 0 && threadIdx.x == 0)) return;

    auto load_row = [&](int row) {
        Inputs in = {};  // any other row is zeros, and adds nothing
        if (row >= 0 && (!FP8 || row < rows)) {
            FOR_CHUNKS (c) {
                in.dout[c] = load_chunk_once(dout, row, c);
                if (NORM) in.total[c] = load_chunk_once(total, row, c);
                if (SKIP) in.dskip[c] = load_chunk_once(dskip, row, c);
            }
            if (NORM) in.stats = stats[row];
        }
        return in;
    };

    int last = FP8 ? (ceil_div(rows, BAND) - blockIdx.x) * BAND - 1 : rows - 1 - blockIdx.x * TEAMS;
    int stride = gridDim.x * TEAMS;
    Inputs next = load_row(last - team_id());
    Chunk gains[CHUNKS];
    if (NORM)
        FOR_CHUNKS (c) gains[c] = load_chunk(gain, 0, c);
    DropoutBits bits(dropout);
    Row dgain = {}, dshift = {}, dbias = {};

    for (int turn = 0; last >= 0; last -= stride, turn ^= 1) {
        int row = last - team_id();
        bool ends_band = FP8 && last % BAND < TEAMS;
        if (FP8) stride = TEAMS + (ends_band ? (gridDim.x - 1) * BAND : 0);
        Inputs in = next;
        next = load_row(row - stride);

        Row d, normed;
        FOR_CHUNKS (c) {
            FOR_VECTOR (i) d[c][i] = in.dout[c][i];
            if (DROP_DOUT) drop_chunk(d[c], bits, row, c);
        }
        if (NORM) {
            float along_ones = 0, along_normed = 0;
            FOR_CHUNKS (c)
                FOR_VECTOR (i) {
                    normed[c][i] = (in.total[c][i] - in.stats.x) * in.stats.y;
                    dgain[c][i] += d[c][i] * normed[c][i];
                    if (SHIFT) dshift[c][i] += d[c][i];
                    d[c][i] *= gains[c][i];
                    along_ones += d[c][i];
                    along_normed += d[c][i] * normed[c][i];
                }
            if (REBUILT && row >= 0) store_output(normed, gains, shift, rebuilt, row);
            float2 means = row_means(along_ones, along_normed, turn);
            if (!CENTRED) means.x = 0;
            FOR_CHUNKS (c)
                FOR_VECTOR (i) d[c][i] = (d[c][i] - means.x - normed[c][i] * means.y) * in.stats.y;
        }
        if (!FP8 && row < 0) continue;

        FOR_CHUNKS (c) {
            if (SKIP)
                FOR_VECTOR (i) d[c][i] += in.dskip[c][i];
            if (dtotal && (!FP8 || row < rows)) store_chunk(dtotal, row, c, d[c], !DROP_DX);
            if (DROP_DX) drop_chunk(d[c], bits, row, c);
            if (!FP8 && dx) store_chunk(dx, row, c, d[c]);
            if (BIAS)
                FOR_VECTOR (i) dbias[c][i] += d[c][i];
            if constexpr (FP8) codes.put(d[c], row, c, true);
        }
        if constexpr (FP8)
            if (ends_band) codes.store(dx_fp8, last / BAND * BAND, rows);
    }
    if (FP8 && !again) leave_maximum(dx_fp8, blockIdx.x, codes.largest);

    if (NORM) {
        store_partial(dgain, gain_partial);
        if (SHIFT) store_partial(dshift, shift_partial);
    }
    if (BIAS) store_partial(dbias, bias_partial);
}
