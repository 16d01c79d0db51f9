// A user's mask, of any type and strides, as padded float32 rows whose largest value is 0.
#include "scalars.hpp"

// Strides are in bytes, and 0 where the mask is broadcast.
struct MaskLayout {
    Index heads, queries, keys, batch_stride, head_stride, query_stride, key_stride;
};

KERNEL prepare_mask(Rows rows, Tensor mask, MaskLayout layout, Index causal, Tensor out) {
    for (Index row : rows.of_team()) {
        Index query = row % layout.queries, plane = row / layout.queries;
        std::uint64_t start = mask.address + plane / layout.heads * layout.batch_stride +
                              plane % layout.heads * layout.head_stride + query * layout.query_stride;
        Index visible = causal ? least(query + 1, layout.keys) : layout.keys;
        float *to = out.as<float>() + row * rows.columns, top = -INFINITE;
        for (Index key : my_items(rows.columns)) {
            float value = -INFINITE;
            if (key < visible) {
                Tensor item{start + key * layout.key_stride, mask.type};
                value = is_float(mask.type) ? load_float(item) : load_bits(item) ? 0.0f : -INFINITE;
            }
            to[key] = value;
            top = value > top ? value : top;
        }
        top = team_max(top);
        if (sycl::isfinite(top))
            for (Index key : my_items(rows.columns)) to[key] -= top;
    }
}
