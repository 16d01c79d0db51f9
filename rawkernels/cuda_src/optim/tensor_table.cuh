// Walking any number of tensors in one launch: each block takes one chunk of one tensor.
//
// Known types leave no branch between a thread's loads, so that all of them are in flight together.
//
// Constants
//     GRAD_TYPE       the code of any_float.cuh that all rows have, or MIXED
//     PARAM_TYPE      likewise
//     MOMENT_TYPE     likewise
//     WORKING_TYPE    likewise
#pragma once
#include "common/any_float.cuh"

constexpr int THREADS = 256, CHUNK = 4096, MIXED = -1;

struct TensorRow {  // `_records.TENSOR_ROW`
    void *grad, *param, *m, *v, *v_max, *working;
    float* step;
    i64 size;
    u16 types[4];

    DEVICE int grad_type() const { return GRAD_TYPE == MIXED ? types[0] : GRAD_TYPE; }
    DEVICE int param_type() const { return PARAM_TYPE == MIXED ? types[1] : PARAM_TYPE; }
    DEVICE int moment_type() const { return MOMENT_TYPE == MIXED ? types[2] : MOMENT_TYPE; }
    DEVICE int working_type() const { return WORKING_TYPE == MIXED ? types[3] : WORKING_TYPE; }
};

struct Table {
    const TensorRow* rows;
    const int* first_chunk;  // of each row, and then the number of chunks
    const int* chunk_row;
    float2* partial;  // room for two doubles to each chunk
    int count;
};

template <int N> struct Width {
    static constexpr int value = N;
};

struct TensorChunk {
    int index;
    TensorRow row;
    i64 start;

    DEVICE TensorChunk(const Table& table, int number = blockIdx.x)
        : index(table.chunk_row[number]), row(table.rows[index]) {
        start = i64(number - table.first_chunk[index]) * CHUNK;
    }

    DEVICE bool is_aligned() const {
        u64 addresses =
            u64(row.grad) | u64(row.param) | u64(row.m) | u64(row.v) | u64(row.v_max) | u64(row.working);
        return addresses % 16 == 0;
    }

    // Whether every thread has its full share, four values at a time.
    DEVICE bool is_whole() const { return is_aligned() && row.size - start >= CHUNK; }

    // Calls visit(position, Width<N>) for the thread's values: four at a time where addresses allow.
    // There are none in the spare chunks of a matrix that weight_codes.cuh cuts into tiles.
    template <class Visit> DEVICE void for_each(Visit visit) const {
        int size = min(row.size - start, i64(CHUNK)), wide = is_aligned() ? size / 4 * 4 : 0;
        if (wide == CHUNK) {
            UNROLL
            for (int i = 0; i < CHUNK; i += 4 * THREADS) visit(start + i + 4 * threadIdx.x, Width<4>());
            return;
        }
        for (int i = 4 * threadIdx.x; i < wide; i += 4 * THREADS) visit(start + i, Width<4>());
        for (int i = wide + threadIdx.x; i < size; i += THREADS) visit(start + i, Width<1>());
    }
};
