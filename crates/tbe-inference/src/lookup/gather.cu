// The unpooled lookup. `gather.cuh` describes it.
#include "gather.cuh"

constexpr u32 THREADS = 128;
constexpr u32 BLOCKS_PER_SM = 8;
constexpr u32 COPIES = TYPE == AT_RUN_TIME || !ALIGNED ? 1 : TYPE == F32 ? 2 : 4;

UNTYPED_KERNEL(quantized_gather, THREADS, BLOCKS_PER_SM, Inference) {
    launch_dependents();
    grid_dependency_wait();
    Findings findings = p.audit.open<THREADS>(p.batch);
    inspect<THREADS>(p.batch);
    if (!must_wait<ADDRESSED>(p.batch, p.rows)) {
        gather<THREADS, COPIES>(p, p.batch, findings);
    }
    findings.raise(p.batch);
}
