// A user's mask, of any type and strides, as the padded float32 rows that attention adds.
// A warp takes a row, and lowers it by its maximum so that large offsets cost the scores no precision.
//
// Constants
//     FROM        the mask's type
//     ADDITIVE    whether its values are added, or only say which keys are seen
#include "common/common.cuh"

KERNEL __launch_bounds__(128)
    prepare_mask(const u8* mask, i64 sequence_stride, i64 head_stride, i64 query_stride, i64 key_stride,
                 float* out, i64 rows, int heads, int queries, int keys, int padded, int causal) {
    await_previous_kernel();
    i64 row = i64(blockIdx.x) * 4 + threadIdx.x / 32;
    if (row >= rows) return;
    int query = row % queries, visible = causal ? query + 1 : keys;
    mask +=
        row / queries / heads * sequence_stride + row / queries % heads * head_stride + query * query_stride;

    auto entry = [&](int key) -> double {
        if (key >= visible) return -INFINITE;
        double value = *reinterpret_cast<const FROM*>(mask + key * key_stride);
        return ADDITIVE ? value : value ? 0 : -INFINITE;
    };
    double top = -INFINITE;
    for (int key = lane_id(); key < visible; key += 32) top = fmax(top, entry(key));
    UNROLL
    for (int step = 16; step; step /= 2) top = fmax(top, __shfl_xor_sync(ALL_LANES, top, step));
    if (isinf(top)) top = 0;
    for (int key = lane_id(); key < padded; key += 32) out[row * padded + key] = entry(key) - top;
}
