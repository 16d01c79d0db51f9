// total = the sum of three looked-up rows;  out = dropout(LayerNorm(total)), in one pass.
//
// Constants
//     DROPOUT    whether there is any
#include "rows/row.cuh"

KERNEL __launch_bounds__(THREADS)
    embed(const int* ids, const T* words, const T* positions, const T* types, const T* gain, const T* shift,
          float eps, T* total, T* out, float2* stats, int rows, const __grid_constant__ Dropout dropout) {
    await_previous_kernel();
    int row = blockIdx.x * TEAMS + team_id();
    if (row >= rows) return;  // a team of several warps has its block to itself

    int word = ids[row], position = ids[i64(rows) + row], type = ids[2 * i64(rows) + row];
    Row sum;
    FOR_CHUNKS (c) {
        Chunk a = load_chunk(words, word, c), b = load_chunk(positions, position, c),
              d = load_chunk(types, type, c);
        FOR_VECTOR (i) sum[c][i] = a[i] + b[i] + d[i];
        round_to_storage(sum[c]);
    }
    if (total)
        FOR_CHUNKS (c) store_chunk(total, row, c, sum[c]);

    float2 moments = layer_norm(sum, gain, shift, eps);
    if (stats && threadIdx.x % TEAM == 0) stats[row] = moments;

    DropoutBits bits(dropout);
    FOR_CHUNKS (c) {
        if (DROPOUT) drop_chunk(sum[c], bits, row, c);
        store_chunk(out, row, c, sum[c]);
    }
}
