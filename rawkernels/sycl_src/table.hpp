// Many tensors in one launch. They are cut into chunks, and a team finds its own by binary search.
#pragma once

#include "scalars.hpp"

// TENSOR_ROW of rawkernels/_records.py.
struct TensorRow {
    std::uint64_t grad, param, m, v, v_max, working, step;
    Index size;
    std::uint16_t grad_type, param_type, moment_type, working_type;
};
static_assert(sizeof(TensorRow) == 72);

struct Chunk {
    Index tensor, first, count;
    TensorRow row;

    INLINE Tensor grad() const { return {row.grad, Type(row.grad_type)}; }
    INLINE Tensor param() const { return {row.param, Type(row.param_type)}; }
    INLINE Tensor m() const { return {row.m, Type(row.moment_type)}; }
    INLINE Tensor v() const { return {row.v, Type(row.moment_type)}; }
    INLINE Tensor v_max() const { return {row.v_max, Type(row.moment_type)}; }

    INLINE void store_param(Index at, Index n, Floats value) const {
        param().store(at, n, value);
        if (row.working) Tensor{row.working, Type(row.working_type)}.store(at, n, param().rounded(value));
    }
};

struct Table {
    std::uint64_t rows_address, starts_address, sums_address;
    Index tensors, chunks, chunk_size;

    INLINE const TensorRow* rows() const { return pointer_to<TensorRow>(rows_address); }

    // Each tensor's first chunk, and then the number of chunks.
    INLINE const Index* starts() const { return pointer_to<Index>(starts_address); }

    // Room for two sums for each chunk, as [2, chunks].
    INLINE Tensor sums() const { return {sums_address, FLOAT32}; }

    INLINE void store_sum(int which, Floats part) const {
        float sum = team_sum(sum_lanes(part));
        if (lane() == 0) sums().as<float>()[which * chunks + team_index()] = sum;
    }

    INLINE Chunk team_chunk() const {
        Index low = 0, high = tensors;
        while (high - low > 1) {
            Index middle = (low + high) / 2;
            if (starts()[middle] <= team_index())
                low = middle;
            else
                high = middle;
        }
        Index first = (team_index() - starts()[low]) * chunk_size;
        return {low, first, least(chunk_size, rows()[low].size - first), rows()[low]};
    }
};
