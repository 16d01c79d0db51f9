// Adds up, in a fixed order, what each sequence gave to the gradient of an array by distance.
#include "distances.hpp"

// `rows` describes `d_distance`.
KERNEL finish_distance_sums(Attention spec, Rows rows, Tensor by_sequence, Tensor d_distance) {
    DistanceSums sums{spec, by_sequence};
    Index parts = spec.distance_qk ? 2 : 1, size = spec.distance_qk ? spec.head_size : 1;
    for (Index row : rows.of_team())
        for (Index item : my_items(parts * spec.heads))
            for (Index c = 0; c < size; c += WIDTH) {
                Index part = item / spec.heads, number = item % spec.heads;
                int distance = row - spec.max_length;
                Floats sum = 0.0f;
                for (Index sequence = 0; sequence < spec.sequences; ++sequence) {
                    Head head(spec, sequence * spec.heads + number);
                    if (sycl::abs(distance) >= head.length) continue;
                    Tensor own{std::uint64_t(sums.from(head, distance).values), FLOAT32};
                    sum += own.load(part * spec.padded_size() + c, size - c);
                }
                Index at = row * rows.columns + item * size + c;
                if (spec.distance_qk)
                    d_distance.store(at, size - c, part ? sum : sum * spec.scale());
                else
                    d_distance.add(at, 1, sum);
            }
}
