// Follows every lookup, and returns at once unless that met a bad index or offset, so the launch is all that it costs.
// Otherwise it splits its work as the lookup does, on a block per SM. See `bounds.cuh` in fbgemm-tbe-common.
#define ROW_TYPE AT_RUN_TIME
#define OUTPUT_TYPE AT_RUN_TIME
#define ALIGNMENT Alignment::None
#define ADDRESSED AT_RUN_TIME
#define WEIGHTED AT_RUN_TIME
#define WIDE_INDICES AT_RUN_TIME
#define EVEN 0
#include "gather.cuh"
#include "pool.cuh"

KERNEL(quantized_recheck, 1) {
    SHARED u32 scan_storage[THREADS / WARP];
    SHARED PoolStorage<MAX_SUMS> storage;
    launch_dependents();
    grid_dependency_wait();
    p.report.recheck<THREADS>(p.batch, scan_storage, [&](const BatchParams& repaired, BoundsFlags& unused) {
        if (repaired.pooling == Pooling::None) {
            gather<THREADS, 1>(p, repaired, unused);
        } else {
            pool<THREADS, 1>(p, repaired, storage, unused);
        }
    });
}
