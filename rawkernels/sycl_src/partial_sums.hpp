// Column sums in a fixed order. Each team adds its rows into its own row of a float32 array, in which
// a column always belongs to the same work-item; `finish_column_sum` then adds those rows up.
#pragma once

#include "tensor.hpp"

struct PartialSums {
    Tensor sums;  // absent if the sum is not wanted

    INLINE PartialSums(Tensor all, Index columns) : sums{0, FLOAT32} {
        if (!all) return;
        sums.address = all.address + sizeof(float) * team_index() * divide_up<Index>(columns, 8) * 8;
        for (Index c : my_vectors(columns)) write(sums.as<float>() + c, Floats(0.0f));
    }

    // Rows are padded to a multiple of 8, so a vector always fits.
    INLINE void add(Index column, Floats x) const {
        if (sums) sums.add(column, WIDTH, x);
    }
};
