// The second half of every column sum. Kernels leave rows of partial sums; one launch at the end of a
// block of operations adds up all of them, in a fixed order.
#include "any_float.cuh"

struct Sum {
    const float* partial;  // [rows, columns]
    void* out;
    int rows;
    int columns;
    int type;
    int accumulate;
};

struct Sums {
    Sum sums[8];
};

// A block takes 32 columns, of the first sum that has any left.
KERNEL __launch_bounds__(512) finish_sums(const __grid_constant__ Sums all) {
    await_previous_kernel();
    int which = 0, block = blockIdx.x, warp = threadIdx.x / 32;
    while (block >= ceil_div(all.sums[which].columns, 32)) block -= ceil_div(all.sums[which++].columns, 32);
    const Sum& job = all.sums[which];
    int column = block * 32 + lane_id();

    __shared__ float warps[16][32];
    float sum = 0;
    if (column < job.columns) {
#pragma unroll 8
        for (int row = warp; row < job.rows; row += 16) sum += job.partial[i64(row) * job.columns + column];
    }
    warps[warp][lane_id()] = sum;
    __syncthreads();
    if (warp || column >= job.columns) return;

    float total[1] = {0};
    if (job.accumulate) load_any(job.out, job.type, column, total);
    UNROLL for (int w = 0; w < 16; w++) total[0] += warps[w][lane_id()];
    store_any(job.out, job.type, column, total);
}
