// Prefix sums of lists of integers, and the checks of lengths on the way. `prefix_sum.cuh` gives the work split and
// the limit.
#include "prefix_sum.cuh"

DEVICE void load_terms(const DeviceScan& p, const ScanJob& job, u64 row, u64 first, u64 end, i64 (&terms)[SCAN_ITEMS]) {
    const Ints& list = CHECKED && job.indices ? job.indices : job.values;
    first += thread_id();
#pragma unroll
    for (u32 i = 0; i < SCAN_ITEMS; ++i) {
        terms[i] = first + i * SCAN_THREADS < end ? list[row + first + i * SCAN_THREADS] : 0;
    }
    if (CHECKED && job.indices) {
#pragma unroll
        for (u32 i = 0; i < SCAN_ITEMS; ++i) {
            u64 at = first + i * SCAN_THREADS;
            terms[i] = at < end && p.checks.is_index(list, at, terms[i], job.values.len) ? job.values[terms[i]] : 0;
        }
        // The scan of all the lengths reports the bad ones.
#pragma unroll
        for (u32 i = 0; i < SCAN_ITEMS; ++i) {
            terms[i] = clamp<i64>(terms[i], 0, job.limit);
        }
    } else if (CHECKED && job.limit >= 0) {
#pragma unroll
        for (u32 i = 0; i < SCAN_ITEMS; ++i) {
            terms[i] = p.checks.within(list, first + i * SCAN_THREADS, terms[i], 0, job.limit);
        }
    }
}

KERNEL(scan_lists, 4) {
    SHARED ScanMemory memory;
    prefix_sums(p, memory, [&](const ScanJob& job, u64 row, u64 first, u64 end, i64(&terms)[SCAN_ITEMS]) {
        load_terms(p, job, row, first, end, terms);
    });
}
