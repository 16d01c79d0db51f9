// An activation's gradient, the bias gradient and the activation itself, from one exponential.
#include "activation.hpp"
#include "partial_sums.hpp"

KERNEL activation_backward(Rows rows, Tensor dy, Tensor preactivation, Activation activation, Tensor out,
                           Tensor rebuilt, Tensor bias_sums) {
    PartialSums dbias(bias_sums, rows.columns);
    for (Index row : rows.of_team())
        for (Index c : my_vectors(rows.columns)) {
            Index at = row * rows.columns + c, n = rows.columns - c;
            Activated activated = activate(activation, preactivation.load(at, n));
            Floats d = dy.load(at, n) * activated.slope;
            out.store(at, n, d);
            if (rebuilt) rebuilt.store(at, n, activated.value);
            dbias.add(c, d);
        }
}
