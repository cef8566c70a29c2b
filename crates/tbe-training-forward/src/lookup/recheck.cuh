// Follows every lookup, and returns at once unless that met a bad index or offset, so the launch is all that it costs.
// Otherwise it splits its work as the lookup does. See `bounds.cuh` in fbgemm-tbe-common.
#pragma once
#define TABLE_TYPE AT_RUN_TIME
#define OUTPUT_TYPE AT_RUN_TIME
#define ALIGNED AT_RUN_TIME
#define ADDRESSED AT_RUN_TIME
#define WEIGHTED AT_RUN_TIME
#define WIDE_INDICES AT_RUN_TIME
// Every first call waits for this kernel to compile, and wider vectors would make three times the code.
#define VECTOR_WIDTHS 4
#define EVEN 0
#include "gather.cuh"
#include "pool.cuh"

template <u32 THREADS> DEVICE void recheck(const ForwardParams& p, u32 (&scan_storage)[THREADS / WARP]) {
    SHARED PoolStorage<MAX_WIDTH> storage;
    p.report.recheck<THREADS>(p.batch, scan_storage, [&](const BatchParams& repaired, BoundsFlags& unused) {
        if (repaired.pooling == Pooling::None) {
            gather<THREADS, 1>(p, repaired, unused);
        } else {
            pool<THREADS, 1>(p, repaired, storage, unused);
        }
    });
}
