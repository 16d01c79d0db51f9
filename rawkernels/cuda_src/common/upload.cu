// A small upload that travels in the launch's own arguments: no staging memory, and a graph can hold it.
// A somewhat larger one is fetched from pinned memory by a kernel, which starts sooner than the copy engine.
#include "common/common.cuh"

struct Payload {
    u8 bytes[1024];
};

KERNEL __launch_bounds__(256) upload(u8* out, int size, const __grid_constant__ Payload payload) {
    await_previous_kernel();
    for (int i = threadIdx.x; i < size; i += 256) out[i] = payload.bytes[i];
}

KERNEL __launch_bounds__(256) fetch_pinned(uint4* out, const uint4* pinned, int count) {
    await_previous_kernel();
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i < count) out[i] = __ldcv(pinned + i);
}
