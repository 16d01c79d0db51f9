// Three table look-ups, LayerNorm and dropout in one pass; and a table's gradient without atomics.
#include "norm.hpp"

KERNEL embed(Rows rows, Tensor ids, Tensor first, Tensor second, Tensor third, Norm norm, Dropout dropout,
             Tensor total, Tensor out, Tensor stats) {
    Tensor kept = total ? total : out;
    Index columns = rows.columns;
    for (Index row : rows.of_team()) {
        const int* id = ids.as<int>() + row;
        Index a = id[0] * columns, b = id[rows.count] * columns, d = id[2 * rows.count] * columns;
        Floats sum = 0.0f;
        for (Index c : my_vectors(columns)) {
            Index n = columns - c;
            Floats value = first.load(a + c, n) + second.load(b + c, n) + third.load(d + c, n);
            kept.store(row * columns + c, n, value);
            sum += kept.rounded(value);
        }
        normalize_row(kept, sum, row, columns, norm, dropout, out, stats);
    }
}

// `rows` counts places in sorted order. The team that holds the first of equal ids adds them all.
KERNEL embed_grad_table(Rows rows, Tensor dtotal, Tensor ids, Tensor order, Tensor dtable) {
    auto id_at = [&](Index place) { return ids.as<int>()[order.as<int>()[place]]; };
    Index columns = rows.columns;
    for (Index first : rows.of_team()) {
        int id = id_at(first);
        if (id < 0 || (first && id_at(first - 1) == id)) continue;
        Index last = first + 1;
        while (last < rows.count && id_at(last) == id) ++last;
        for (Index c : my_vectors(columns)) {
            Floats sum = 0.0f;
            for (Index place = first; place < last; ++place)
                sum += dtotal.load(order.as<int>()[place] * columns + c, columns - c);
            dtable.add(id * columns + c, columns - c, sum);
        }
    }
}
