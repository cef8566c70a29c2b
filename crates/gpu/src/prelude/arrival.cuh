// Lets the last of several blocks go on with what all of them have written, so that none waits and no launch is needed.
#pragma once
#include "prelude.cuh"

// Returns the count before. It releases this block's writes, and acquires those of the blocks that came earlier.
DEVICE u32 add_arrival(u32* count, u32 share) {
    u32 before;
#ifdef __CUDA_ARCH__
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(count), "r"(share) : "memory");
#else
    threadfence();
    before = atomic_add(count, share);
    threadfence();
#endif
    return before;
}

// Adds `share` to a count that was zero at first. Returns whether that makes `total`: then this block sees what the
// others wrote before they arrived, and the count is zero again. The whole block calls this, with a shared `is_last`.
DEVICE bool arrives_last(u32& is_last, u32* count, u32 total, u32 share = 1) {
    sync_block();
    if (thread_id() == 0) {
        is_last = share == total || add_arrival(count, share) + share == total;
        if (is_last) {
            *count = 0;
        }
    }
    sync_block();
    return is_last;
}
