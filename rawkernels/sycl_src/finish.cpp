// The pass that follows a oneMKL product.
#include "finish.hpp"

// An output may be `product`.
KERNEL finish_product(Rows rows, Tensor product, Finish finish) {
    for (Index row : rows.of_team())
        for (Index c : my_vectors(rows.columns)) {
            Index at = row * rows.columns + c, n = rows.columns - c;
            finish.store(at, c, n, product.load(at, n));
        }
}
