// Follows every lookup, and returns at once unless that met a bad index or offset. See `bounds.cuh`.
#define TYPE AT_RUN_TIME
#define OUTPUT AT_RUN_TIME
#define ALIGNED 0
#define ADDRESSED AT_RUN_TIME
#define WEIGHTED AT_RUN_TIME
#define WIDE_INDICES AT_RUN_TIME
#define SHARING 0
#include "gather.cuh"
#include "pool.cuh"

constexpr u32 THREADS = 256;

UNTYPED_KERNEL(quantized_recheck, THREADS, 1, Inference) {
    SHARED u32 of_warp[THREADS / WARP];
    launch_dependents();
    grid_dependency_wait();
    p.audit.close<THREADS>(p.batch, of_warp, [&](const Batch& ordered, Findings& unused) {
        if (ordered.pooling == POOL_NONE) {
            gather<THREADS, 1>(p, ordered, unused);
        } else {
            pool<THREADS, 1>(p, ordered, unused);
        }
    });
}
