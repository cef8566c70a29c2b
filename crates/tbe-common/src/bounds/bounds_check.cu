// `bounds_check_indices`: repairs indices and offsets in place. A thread takes an offset or a lookup in a grid-stride
// loop, and memory bandwidth is the limit.
#include "bounds.cuh"
#include "pdl.cuh"

STRUCT(BoundsCheckParams);

DEVICE void store_index(const void* list, bool wide, u32 position, i64 value) {
    store_key((void*)list, wide, position, value);
}

KERNEL(inspect_offsets, 1) {
    launch_dependents();
    grid_dependency_wait();
    if (grid_thread(THREADS) == 0) {
        init_flag_buffer(p.batch);
        if (p.report.count) {
            *p.report.count = 0;
        }
    }
    for (u64 f = grid_thread(THREADS); p.rows && f < p.batch.feature_count; f += grid_size(THREADS)) {
        Feature feature = {};
        feature.table.rows = max<i64>(p.rows[f], 0);
        feature.table.dim = 1;
        p.features[f] = feature;
    }
    check_offsets<THREADS>(p.batch);
}

// Repairs the offsets in place. One block does, since all others must have read them as they were given.
DEVICE void store_offsets(const BatchParams& given, const BatchParams& repaired) {
    for (u32 bag = thread_id(); bag <= given.bags; bag += THREADS) {
        u32 offset = repaired.offset(bag);
        if (offset != given.given_offset(bag)) {
            store_index(given.offsets, given.wide_offsets, bag, offset);
        }
    }
}

KERNEL(check_indices, 1) {
    SHARED u32 scan_storage[THREADS / WARP];
    SHARED u32 is_last;
    launch_dependents();
    grid_dependency_wait();
    BoundsFlags flags = peek_flags(p.batch);
    BatchParams repaired = repair_offsets<THREADS>(p.batch, flags, scan_storage);
    p.report.record_all<THREADS>(p.batch, repaired, [&](const Lookup& lookup) {
        if (p.repair) {
            store_index(p.batch.indices, p.batch.wide_indices, lookup.position, lookup.row);
        }
    });
    if (!flags.out_of_bounds) {
        return;
    }
    threadfence();
    sync_block();
    if (thread_id() == 0) {
        is_last = lower_flags_if_last(p.batch);
    }
    sync_block();
    if (is_last && p.repair) {
        store_offsets(p.batch, repaired);
    }
}
