// Sums over rows, in two stages so that their order is fixed.
#include "partial_sums.hpp"

KERNEL column_sum(Rows rows, Tensor x, Tensor partial_sums) {
    PartialSums sums(partial_sums, rows.columns);
    for (Index row : rows.of_team())
        for (Index c : my_vectors(rows.columns))
            sums.add(c, x.load(row * rows.columns + c, rows.columns - c));
}

// Each team takes `span` columns of the `count` rows of partial sums.
KERNEL finish_column_sum(Tensor partial_sums, Index count, Index columns, Index span, Tensor out,
                         Index accumulate) {
    Index first = team_index() * span, pitch = divide_up<Index>(columns, 8) * 8;
    for (Index offset : my_vectors(least(span, columns - first))) {
        Index c = first + offset;
        Floats sum = 0.0f;
        for (Index row = 0; row < count; ++row) sum += read(partial_sums.as<float>() + row * pitch + c);
        if (accumulate) sum += out.load(c, columns - c);
        out.store(c, columns - c, sum);
    }
}
