// The unpooled lookup. `gather.cuh` describes it.
#include "gather.cuh"

constexpr u32 THREADS = 128;
constexpr u32 BLOCKS_PER_SM = 8;

UNTYPED_KERNEL(tbe_gather, THREADS, BLOCKS_PER_SM, Forward) {
    Findings findings = p.begin<THREADS>();
    inspect<THREADS>(p.batch);
    if (!must_wait<ADDRESSED>(p.batch, p.rows)) {
        gather<THREADS>(p, p.batch, findings);
    }
    findings.raise(p.batch);
}
