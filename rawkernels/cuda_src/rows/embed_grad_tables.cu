// dtable[ids[i]] += dtotal[i] for up to three tables, in a fixed order and with even work however ids repeat.
//
// Rows are visited in sorted order, in spans of 32. A run of equal ids inside a span goes straight to
// the table. A run that crosses spans leaves its part in `edges`, and the second kernel adds the
// parts. Each table row has one writer, so its atomic add is only a way not to wait for the old value.
//
// Constants
//     ELEMENT    the type of dtotal
//     TABLES     how many there are
//     VECTOR     neighbouring values that a thread moves at once
#include "common/common.cuh"

// 0 leaves it to the compiler, which for Blackwell would spill to fit one more block.
constexpr int LEAST_BLOCKS = __CUDA_ARCH__ >= 1000;

constexpr int SPAN = 32, NO_ID = -1;

struct Tables {
    const int* ids;    // [table][row]
    const int* order;  // likewise
    float* dtables[3];
    float* edges;  // [table][span][entering, leaving][column]
    int rows;
    int columns;
};

// This block's table and this thread's columns. `y` counts the tables, then `threads` vectors of each.
struct OneTable {
    const int *ids, *order;
    float *dtable, *edges;
    int rows, columns, column;

    DEVICE OneTable(const Tables& all, u32 threads, u32 y) : rows(all.rows), columns(all.columns) {
        u32 across = gridDim.y / TABLES, k = y / across;
        column = (y % across * threads + threadIdx.x % threads) * VECTOR;
        ids = all.ids + i64(k) * rows;
        order = all.order + i64(k) * rows;
        dtable = all.dtables[k] + column;
        edges = all.edges + 2 * i64(k) * ceil_div(rows, SPAN) * columns + column;
    }

    DEVICE int sorted_id(int i) const { return i >= 0 && i < rows ? ids[order[i]] : NO_ID; }
    DEVICE float* edge(int span, bool leaving) const { return edges + (2 * i64(span) + leaving) * columns; }
    DEVICE float* row(int id) const { return dtable + i64(id) * columns; }
};

DEVICE void add_to_table(float* to, const float (&x)[VECTOR]) {
#if __CUDA_ARCH__ >= 900 && VECTOR == 4
    atomicAdd(reinterpret_cast<float4*>(to), float4{x[0], x[1], x[2], x[3]});
#else
    UNROLL
    for (int v = 0; v < VECTOR; v++) atomicAdd(to + v, x[v]);
#endif
}

KERNEL __launch_bounds__(64, LEAST_BLOCKS) sum_spans(const T* dtotal, const __grid_constant__ Tables all) {
    await_previous_kernel();
    OneTable table(all, 64, blockIdx.y);
    __shared__ int span_ids[SPAN + 2], span_rows[SPAN];  // the ids include one neighbour on each side
    int span = blockIdx.x, first = span * SPAN, thread = threadIdx.x;
    if (thread < SPAN + 2) span_ids[thread] = table.sorted_id(first + thread - 1);
    if (thread < SPAN) span_rows[thread] = table.order[min(first + thread, table.rows - 1)];
    __syncthreads();
    if (table.column >= table.columns) return;

    Vector<T, VECTOR> values[SPAN];
    UNROLL
    for (int i = 0; i < SPAN; i++)
        values[i] = load<VECTOR>(dtotal + i64(span_rows[i]) * table.columns + table.column);

    float sum[VECTOR] = {};
    UNROLL
    for (int i = 0; i < SPAN; i++) {
        int id = span_ids[i + 1];
        bool ends = id != span_ids[i + 2];
        UNROLL
        for (int v = 0; v < VECTOR; v++) sum[v] += values[i][v];
        if (!ends && i < SPAN - 1) continue;
        if (id == span_ids[0])
            store<VECTOR>(table.edge(span, false), sum);
        else if (!ends)
            store<VECTOR>(table.edge(span, true), sum);
        else if (id >= 0)
            add_to_table(table.row(id), sum);
        UNROLL
        for (int v = 0; v < VECTOR; v++) sum[v] = 0;
    }
}

// Only the blocks of the span in which a crossing run begins have work: 32 vectors of columns each.
KERNEL __launch_bounds__(256, LEAST_BLOCKS) join_spans(const __grid_constant__ Tables all) {
    await_previous_kernel();
    // The token types have the longest runs, so they start first.
    OneTable table(all, 32, gridDim.y - 1 - blockIdx.y);
    int span = blockIdx.x, warp = threadIdx.x / 32;
    auto id_at = [&](int s, int i) { return table.sorted_id(s * SPAN + i); };
    int before = id_at(span, -1), last = id_at(span, SPAN - 1), id = id_at(span + 1, 0);
    if (id < 0 || id != last || id == before) return;

    int end = span + 1;  // the first span that the run does not enter
    for (int entered = 256; entered == 256; end += entered)
        entered = __syncthreads_count(id_at(end + threadIdx.x, 0) == id);

    __shared__ float sums[8][VECTOR][32];
    float sum[VECTOR] = {};
    bool inside = table.column < table.columns;
    if (inside) {
#pragma unroll 8
        for (int s = span + warp; s < end; s += 8) {
            auto part = load<VECTOR>(table.edge(s, s == span));
            UNROLL
            for (int v = 0; v < VECTOR; v++) sum[v] += part[v];
        }
    }
    UNROLL
    for (int v = 0; v < VECTOR; v++) sums[warp][v][lane_id()] = sum[v];
    __syncthreads();
    if (warp || !inside) return;
    UNROLL
    for (int w = 1; w < 8; w++) {
        UNROLL
        for (int v = 0; v < VECTOR; v++) sum[v] += sums[w][v][lane_id()];
    }
    add_to_table(table.row(id), sum);
}
