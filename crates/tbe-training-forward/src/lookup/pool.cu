// The pooled lookup. `pool.cuh` describes it.
#include "pool.cuh"

// Small blocks: a block holds its place until its longest bags are done.
constexpr u32 THREADS = 64;
constexpr u32 BLOCKS_PER_SM = 16;
constexpr u32 IN_FLIGHT = 4;

UNTYPED_KERNEL(tbe_pool, THREADS, BLOCKS_PER_SM, Forward) {
    Findings findings = p.begin<THREADS>();
    if (!must_wait<ADDRESSED>(p.batch, p.rows)) {
        pool<THREADS, IN_FLIGHT>(p, p.batch, findings);
    }
    findings.raise(p.batch);
}
