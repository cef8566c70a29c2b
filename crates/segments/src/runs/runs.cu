// Numbers the runs of sorted keys: a prefix sum, split as `prefix_sum.cuh` says, whose terms are 1 where a run starts.
// The flags are never stored, so this reads each key and writes each rank once. Memory bandwidth is the limit.
#include "prefix_sum.cuh"
#include "runs.cuh"

STRUCT(RankRuns);

KERNEL(rank_runs, 4) {
    SHARED ScanMemory memory;
    prefix_sums(p.scan, memory, [&](const ScanJob&, u64, u64 first, u64 end, i64(&terms)[SCAN_ITEMS]) {
#pragma unroll
        for (u32 i = 0; i < SCAN_ITEMS; ++i) {
            u64 at = first + i * SCAN_THREADS + thread_id();
            terms[i] = at < end && p.keys.starts_run(at);
        }
    });
}
