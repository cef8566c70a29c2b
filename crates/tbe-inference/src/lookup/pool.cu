// The pooled lookup. `pool.cuh` describes it.
#include "pool.cuh"

// Small blocks: a block holds its place until its longest bags are done. A variant that knows little stays short.
constexpr u32 THREADS = 64;
constexpr u32 BLOCKS_PER_SM = (TYPE <= BF16 || TYPE == INT2 ? 16 : TYPE == INT4 ? 14 : 12) - 2 * SHARING;
constexpr u32 IN_FLIGHT = ALIGNED == AT_RUN_TIME ? 1 : TYPE == AT_RUN_TIME || !ALIGNED ? 2 : 4;

UNTYPED_KERNEL(quantized_pool, THREADS, BLOCKS_PER_SM, Inference) {
    launch_dependents();
    grid_dependency_wait();
    Findings findings = p.audit.open<THREADS>(p.batch);
    if (!must_wait<ADDRESSED>(p.batch, p.rows)) {
        pool<THREADS, IN_FLIGHT>(p, p.batch, findings);
    }
    findings.raise(p.batch);
}
