// `bounds_check_indices`: repairs indices and offsets in place. Memory-bound, and one pass over each list.
#include "bounds.cuh"

constexpr u32 THREADS = 256;

struct Check {
    Batch batch;
    Audit audit;
    const i64* rows;    // per feature, as the caller has them; null if only the offsets are to be inspected
    Feature* features;  // made from those
    u32 repair;
};

DEVICE void store_index(const void* list, bool wide, u32 at, i64 value) { store_key((void*)list, wide, at, value); }

UNTYPED_KERNEL(inspect_offsets, THREADS, 1, Check) {
    if (grid_thread(THREADS) == 0) {
        open_guard(p.batch);
        if (p.audit.count) {
            *p.audit.count = 0;
        }
    }
    for (u64 f = grid_thread(THREADS); p.rows && f < p.batch.feature_count; f += grid_size(THREADS)) {
        p.features[f] = {{0, (u64)max<i64>(p.rows[f], 0), 0, 1}, 0};
    }
    inspect<THREADS>(p.batch);
}

UNTYPED_KERNEL(check_indices, THREADS, 1, Check) {
    SHARED u32 of_warp[THREADS / WARP];
    Findings findings = take_findings(p.batch);
    Batch ordered = in_order<THREADS>(p.batch, findings, of_warp);
    p.audit.run<THREADS>(p.batch, ordered, [&](const Lookup& lookup) {
        if (p.repair) {
            store_index(p.batch.indices, p.batch.wide_indices, lookup.position, lookup.row);
        }
    });
    if (grid_thread(THREADS) == 0) {
        p.batch.guard->use_repaired = findings.disordered;
    }
}

// A kernel of its own, because every block of the one before reads the offsets as they were given.
UNTYPED_KERNEL(store_offsets, THREADS, 1, Check) {
    for (u64 bag = grid_thread(THREADS); bag <= p.batch.bags; bag += grid_size(THREADS)) {
        u32 offset = p.batch.guard->use_repaired ? p.batch.repaired[bag] : p.batch.offset((u32)bag);
        if (offset != p.batch.given_offset((u32)bag)) {
            store_index(p.batch.offsets, p.batch.wide_offsets, (u32)bag, offset);
        }
    }
}
