// Holds a stream while the host queues the work of a profile, so that no kernel's time includes the host's.
#include "common/common.cuh"

DEVICE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

KERNEL delay(u64 duration) {
    await_previous_kernel();
    for (u64 start = nanoseconds(); nanoseconds() - start < duration;) __nanosleep(1000);
}
