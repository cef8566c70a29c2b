// The unpooled lookup. `gather.cuh` describes it.
#include "gather.cuh"

constexpr u32 THREADS = 128, RESIDENT = 8, COPIES = TYPE == AT_RUN_TIME || !ALIGNED ? 1 : TYPE == F32 ? 2 : 4;

KERNEL(quantized_gather, THREADS, RESIDENT, Inference) {
    admit_next_kernel();
    await_earlier_kernels();
    Findings findings = p.audit.open<THREADS>(p.batch);
    inspect<THREADS>(p.batch);
    if (!must_wait<ADDRESSED>(p.batch, p.rows)) gather<THREADS, COPIES>(p, p.batch, findings);
    findings.raise(p.batch);
}
