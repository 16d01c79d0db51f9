// dtable[ids[i]] += dtotal[i], in a fixed order and with even work however often one id repeats.
//
// Rows are visited in sorted order, in spans of 32. A run of equal ids inside a span goes straight to
// the table. A run that crosses spans leaves its part in `edges` [span][entering, leaving][column],
// and the second kernel adds the parts. Each table row has one writer, so its atomic add is only a
// way not to wait for the old value.
#include "common.cuh"

constexpr int SPAN = 32, NO_ID = -1;

DEVICE int sorted_id(const int* ids, const int* order, int i, int rows) {
    return i >= 0 && i < rows ? ids[order[i]] : NO_ID;
}

DEVICE void add_to_table(float* to, const float (&x)[VECTOR]) {
#if __CUDA_ARCH__ >= 900 && VECTOR == 4
    atomicAdd(reinterpret_cast<float4*>(to), float4{x[0], x[1], x[2], x[3]});
#else
    UNROLL for (int v = 0; v < VECTOR; v++) atomicAdd(to + v, x[v]);
#endif
}

KERNEL __launch_bounds__(64) sum_spans(
    const T* dtotal, const int* ids, const int* order, float* dtable, float* edges, int rows, int columns) {
    await_previous_kernel();
    __shared__ int span_ids[SPAN + 2], span_rows[SPAN];  // the ids include one neighbour on each side
    int first = blockIdx.x * SPAN, thread = threadIdx.x, column = (blockIdx.y * 64 + thread) * VECTOR;
    if (thread < SPAN + 2) span_ids[thread] = sorted_id(ids, order, first + thread - 1, rows);
    if (thread < SPAN) span_rows[thread] = order[min(first + thread, rows - 1)];
    __syncthreads();
    if (column >= columns) return;

    Vector<T, VECTOR> values[SPAN];
    UNROLL for (int i = 0; i < SPAN; i++) values[i] = load<VECTOR>(dtotal + i64(span_rows[i]) * columns + column);

    float sum[VECTOR] = {}, *edge = edges + 2 * i64(blockIdx.x) * columns + column;
    UNROLL for (int i = 0; i < SPAN; i++) {
        int id = span_ids[i + 1];
        bool ends = id != span_ids[i + 2];
        UNROLL for (int v = 0; v < VECTOR; v++) sum[v] += values[i][v];
        if (!ends && i < SPAN - 1) continue;
        if (id == span_ids[0]) store<VECTOR>(edge, sum);
        else if (!ends) store<VECTOR>(edge + columns, sum);
        else if (id >= 0) add_to_table(dtable + i64(id) * columns + column, sum);
        UNROLL for (int v = 0; v < VECTOR; v++) sum[v] = 0;
    }
}

// Only the blocks of the span in which a crossing run begins have work: 32 vectors of columns each.
KERNEL __launch_bounds__(256) join_spans(
    const int* ids, const int* order, float* dtable, const float* edges, int rows, int columns) {
    await_previous_kernel();
    int span = blockIdx.x, column = (blockIdx.y * 32 + lane_id()) * VECTOR, warp = threadIdx.x / 32;
    auto id_at = [&](int s, int i) { return sorted_id(ids, order, s * SPAN + i, rows); };
    int before = id_at(span, -1), last = id_at(span, SPAN - 1), id = id_at(span + 1, 0);
    if (id < 0 || id != last || id == before) return;

    int end = span + 1;  // the first span that the run does not enter
    for (int entered = 256; entered == 256; end += entered)
        entered = __syncthreads_count(id_at(end + threadIdx.x, 0) == id);

    __shared__ float sums[8][VECTOR][32];
    float sum[VECTOR] = {};
    if (column < columns) {
#pragma unroll 8
        for (int s = span + warp; s < end; s += 8) {
            auto part = load<VECTOR>(edges + (2 * i64(s) + (s == span)) * columns + column);
            UNROLL for (int v = 0; v < VECTOR; v++) sum[v] += part[v];
        }
    }
    UNROLL for (int v = 0; v < VECTOR; v++) sums[warp][v][lane_id()] = sum[v];
    __syncthreads();
    if (warp || column >= columns) return;
    UNROLL for (int w = 1; w < 8; w++) UNROLL for (int v = 0; v < VECTOR; v++) sum[v] += sums[w][v][lane_id()];
    add_to_table(dtable + i64(id) * columns + column, sum);
}
