// Follows every lookup, and returns at once unless that met a bad index or offset. Then it counts and reports the
// repairs, and if offsets were out of order it does the lookup again with repaired ones. See `bounds.cuh`.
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

KERNEL(tbe_recheck, THREADS, 1, Forward) {
    SHARED u32 of_warp[THREADS / WARP];
    Findings findings = take_findings(p.batch), unused;
    if (!findings.faulty) return;
    Batch ordered = in_order<THREADS>(p.batch, findings, of_warp);
    if (findings.disordered && ordered.pooling == POOL_NONE) gather<THREADS>(p, ordered, unused);
    else if (findings.disordered) pool<THREADS, 1>(p, ordered, unused);
    if (p.audit.count || p.audit.report) p.audit.run<THREADS>(p.batch, ordered, [](const Lookup&) {});
}
