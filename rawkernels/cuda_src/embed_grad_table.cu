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

KERNEL __launch_bounds__(128) sum_spans(
    const T* dtotal, const int* ids, const int* order, float* dtable, float* edges, int rows, int columns) {
    await_previous_kernel();
    __shared__ int span_ids[SPAN + 2], span_rows[SPAN];  // the ids include one neighbour on each side
    int first = blockIdx.x * SPAN, column = blockIdx.y * 128 + threadIdx.x;
    if (threadIdx.x < SPAN + 2) span_ids[threadIdx.x] = sorted_id(ids, order, first + int(threadIdx.x) - 1, rows);
    if (threadIdx.x < SPAN) span_rows[threadIdx.x] = order[min(first + int(threadIdx.x), rows - 1)];
    __syncthreads();
    if (column >= columns) return;

    T values[SPAN];
    UNROLL for (int i = 0; i < SPAN; i++) values[i] = dtotal[i64(span_rows[i]) * columns + column];

    float sum = 0, *edge = edges + 2 * i64(blockIdx.x) * columns + column;
    UNROLL for (int i = 0; i < SPAN; i++) {
        int id = span_ids[i + 1];
        bool ends = id != span_ids[i + 2];
        sum += values[i];
        if (!ends && i < SPAN - 1) continue;
        if (id == span_ids[0]) edge[0] = sum;
        else if (!ends) edge[columns] = sum;
        else if (id >= 0) atomicAdd(dtable + i64(id) * columns + column, sum);
        sum = 0;
    }
}

// Only the blocks of the span in which a crossing run begins have work: 32 columns each.
KERNEL __launch_bounds__(256) join_spans(
    const int* ids, const int* order, float* dtable, const float* edges, int rows, int columns) {
    await_previous_kernel();
    int span = blockIdx.x, column = blockIdx.y * 32 + lane_id(), warp = threadIdx.x / 32;
    auto first_id = [&](int s) { return sorted_id(ids, order, s * SPAN, rows); };
    int id = first_id(span + 1);
    int last = sorted_id(ids, order, span * SPAN + SPAN - 1, rows), before = sorted_id(ids, order, span * SPAN - 1, rows);
    if (id < 0 || id != last || id == before) return;

    int end = span + 1;  // the first span that the run does not enter
    for (int entered = 256; entered == 256; end += entered)
        entered = __syncthreads_count(first_id(end + threadIdx.x) == id);

    __shared__ float sums[8][32];
    float sum = 0;
    if (column < columns) {
#pragma unroll 8
        for (int s = span + 1 + warp; s < end; s += 8) sum += edges[2 * i64(s) * columns + column];
    }
    sums[warp][lane_id()] = sum;
    __syncthreads();
    if (warp || column >= columns) return;
    sum = edges[(2 * i64(span) + 1) * columns + column];
    UNROLL for (int w = 0; w < 8; w++) sum += sums[w][lane_id()];
    dtable[i64(id) * columns + column] += sum;
}
