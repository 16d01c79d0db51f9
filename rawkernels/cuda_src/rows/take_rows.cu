// out[i] = x[index[i]], or zeros for a negative index. A warp moves a row.
//
// Constants
//     WORD    the type that a thread moves; a row has `words` of them
#include "common/common.cuh"

KERNEL __launch_bounds__(128) take_rows(const WORD* x, const int* index, WORD* out, int rows, int words) {
    await_previous_kernel();
    i64 row = blockIdx.x * 4 + threadIdx.x / 32;
    if (row >= rows) return;
    i64 from = index[row];
    for (int i = lane_id(); i < words; i += 32)
        out[row * words + i] = from < 0 ? WORD{} : x[from * words + i];
}
