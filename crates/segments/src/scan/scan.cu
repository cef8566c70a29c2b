// Prefix sums of lists of integers, and the checks of lengths on the way. `prefix_sum.cuh` gives the work split and
// the limit.
#include "pdl.cuh"
#include "prefix_sum.cuh"

// Reports a thread's bad elements of a tile. It is a loop of its own, since reports take much code.
DEVICE void report_terms(const DeviceScan& p, const ScanJob& job, u64 at, u64 end) {
#pragma unroll 1
    for (u32 i = 0; i < SCAN_ITEMS && at < end; ++i, at += SCAN_THREADS) {
        if (job.indices) {
            p.checks.is_index(job.indices, at, job.indices[at], job.values.len);
        } else {
            p.checks.length(job.values, at, job.limit);
        }
    }
}

DEVICE void load_terms(const DeviceScan& p, const ScanJob& job, u64 row, u64 first, u64 end, i64 (&terms)[SCAN_ITEMS]) {
    const Ints& list = CHECKED && job.indices ? job.indices : job.values;
    first += thread_id();
    i32 count = (i32)clamp<i64>(end - first, 0, SCAN_TILE);
    list.load_strided<SCAN_THREADS>(terms, row + first, count, 0);
    if (!CHECKED || job.limit < 0) {
        return;
    }
    bool is_bad = false;
    if (job.indices) {
#pragma unroll
        for (u32 i = 0; i < SCAN_ITEMS; ++i) {
            bool exists = (i32)(i * SCAN_THREADS) < count;
            is_bad |= exists && (u64)terms[i] >= job.values.len;
            terms[i] = exists && (u64)terms[i] < job.values.len ? job.values[terms[i]] : 0;
        }
    }
#pragma unroll
    for (u32 i = 0; i < SCAN_ITEMS; ++i) {
        // The scan of all the lengths reports the bad ones among those that are gathered.
        is_bad |= !job.indices && (u64)terms[i] > (u64)job.limit;
        terms[i] = clamp<i64>(terms[i], 0, job.limit);
    }
    if (is_bad) {
        report_terms(p, job, first, end);
    }
}

KERNEL(scan_lists, 4) {
    SHARED ScanMemory memory;
    grid_dependency_wait();
    prefix_sums(p, memory, [&](const ScanJob& job, u64 row, u64 first, u64 end, i64(&terms)[SCAN_ITEMS]) {
        load_terms(p, job, row, first, end, terms);
    });
}
