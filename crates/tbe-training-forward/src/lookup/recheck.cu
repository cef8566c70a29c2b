// Follows every lookup, and returns at once unless that met a bad index or offset. See `bounds.cuh`.
#define TABLE AT_RUN_TIME
#define OUTPUT AT_RUN_TIME
#define ALIGNED AT_RUN_TIME
#define ADDRESSED AT_RUN_TIME
#define WEIGHTED AT_RUN_TIME
#define WIDE_INDICES AT_RUN_TIME
#define RUN_LENGTHS (4 | 8)
#include "gather.cuh"
#include "pool.cuh"

constexpr u32 THREADS = 256;

UNTYPED_KERNEL(tbe_recheck, THREADS, 1, Forward) {
    SHARED u32 of_warp[THREADS / WARP];
    p.audit.close<THREADS>(p.batch, of_warp, [&](const Batch& ordered, Findings& unused) {
        if (ordered.pooling == POOL_NONE) {
            gather<THREADS>(p, ordered, unused);
        } else {
            pool<THREADS, 1>(p, ordered, unused);
        }
    });
}
