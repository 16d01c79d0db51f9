// One vector from a span of each sequence's tokens.
//
// A block takes 32 vectors of the columns of one sequence, and its warps take the rows in turn. A launch
// does one mode, whose vectors are those from column `first_column` of a matrix that is `width` wide.
//
// Constants
//     ELEMENT    the type of the tokens
//     POOLED     the type of the pooled vectors
//     VECTOR     neighbouring values that a thread moves at once
//     MODE       one of `Mode`
#include "common/common.cuh"

// In the order of POOLING_MODES in _records.py.
enum Mode { CLS, MAX, MEAN, MEAN_SQRT_LENGTH, WEIGHTED_MEAN, LAST_TOKEN };

constexpr int WARPS = 8, BLOCK_COLUMNS = 32 * VECTOR;

struct Span {
    int start, end;   // the sequence's rows
    int first, last;  // those that the mode reads, `last` excluded

    DEVICE Span(const int* offsets, const int* skipped) {
        start = offsets[blockIdx.x];
        end = last = offsets[blockIdx.x + 1];
        first = start + (skipped ? min(skipped[blockIdx.x], end - start) : 0);
        if (MODE == CLS && first < last) last = first + 1;
        if (MODE == LAST_TOKEN && first < last) first = last - 1;
    }

    DEVICE float weight(int row) const { return MODE == WEIGHTED_MEAN ? row - start + 1 : 1; }

    DEVICE float divisor() const {
        if (MODE == MAX || first == last) return 1;
        float count = last - first;
        return MODE == MEAN_SQRT_LENGTH ? sqrtf(count) : count * (weight(first) + weight(last - 1)) / 2;
    }
};

// The sum of some rows in one column, or their maximum and its row. With no rows it is {0, -1}.
struct Partial {
    float value;
    int row;

    DEVICE void join(Partial other) {
        if (MODE != MAX)
            value += other.value;
        else if (other.row >= 0 && (row < 0 || other.beats(*this)))
            *this = other;
    }

    // NaN is the largest, and of equals the earlier row wins.
    DEVICE bool beats(Partial other) const {
        if (value == other.value || (isnan(value) && isnan(other.value))) return row < other.row;
        return value > other.value || isnan(value);
    }
};

KERNEL __launch_bounds__(32 * WARPS) pool(const T* x, const int* offsets, const int* skipped, POOLED* out,
                                          int* argmax, int columns, int width, int first_column) {
    await_previous_kernel();
    Span span(offsets, skipped);
    int warp = threadIdx.x / 32, column = blockIdx.y * BLOCK_COLUMNS + lane_id() * VECTOR;
    Partial own[VECTOR];
    UNROLL
    for (int i = 0; i < VECTOR; i++) own[i] = {0, -1};
    if (column < columns) {
#pragma unroll 4
        for (int row = span.first + warp; row < span.last; row += WARPS) {
            auto values = load<VECTOR>(x + i64(row) * columns + column);
            UNROLL
            for (int i = 0; i < VECTOR; i++) own[i].join({span.weight(row) * values[i], row});
        }
    }

    __shared__ Partial warps[WARPS][BLOCK_COLUMNS];
    UNROLL
    for (int i = 0; i < VECTOR; i++) warps[warp][lane_id() * VECTOR + i] = own[i];
    __syncthreads();
    column = blockIdx.y * BLOCK_COLUMNS + threadIdx.x;
    if (threadIdx.x >= BLOCK_COLUMNS || column >= columns) return;
    Partial all = {0, -1};
    UNROLL
    for (int w = 0; w < WARPS; w++) all.join(warps[w][threadIdx.x]);
    out[i64(blockIdx.x) * width + first_column + column] = all.value / span.divisor();
    if (MODE == MAX && argmax) argmax[i64(blockIdx.x) * columns + column] = all.row;
}

// Modes after the first add to `dx`.
KERNEL __launch_bounds__(32 * WARPS)
    pool_backward(T* dx, const int* offsets, const int* skipped, const POOLED* dout, const int* argmax,
                  int columns, int width, int first_column) {
    await_previous_kernel();
    Span span(offsets, skipped);
    int warp = threadIdx.x / 32, column = blockIdx.y * BLOCK_COLUMNS + lane_id() * VECTOR;
    if (column >= columns) return;
    float shares[VECTOR];
    int winners[VECTOR];
    UNROLL
    for (int i = 0; i < VECTOR; i++) {
        shares[i] = dout[i64(blockIdx.x) * width + first_column + column + i] / span.divisor();
        winners[i] = MODE == MAX ? argmax[i64(blockIdx.x) * columns + column + i] : -1;
    }
    for (int row = span.start + warp; row < span.end; row += WARPS) {
        T* to = dx + i64(row) * columns + column;
        auto before = first_column ? load<VECTOR>(to) : Vector<T, VECTOR>{};
        float d[VECTOR];
        UNROLL
        for (int i = 0; i < VECTOR; i++) {
            bool was_read = MODE == MAX ? row == winners[i] : row >= span.first && row < span.last;
            d[i] = before[i] + (was_read ? span.weight(row) * shares[i] : 0);
        }
        store<VECTOR>(to, d);
    }
}
