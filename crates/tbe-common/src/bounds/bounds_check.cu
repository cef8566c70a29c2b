// `bounds_check_indices`: repairs indices and offsets in place. A thread takes an offset or a lookup in a grid-stride
// loop, and memory bandwidth is the limit.
#include "bounds.cuh"

STRUCT(BoundsCheckParams);

DEVICE void store_index(const void* list, bool wide, u32 position, i64 value) {
    store_key((void*)list, wide, position, value);
}

KERNEL(inspect_offsets, 1) {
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

KERNEL(check_indices, 1) {
    SHARED u32 scan_storage[THREADS / WARP];
    BoundsFlags flags = take_flags(p.batch);
    BatchParams repaired = repair_offsets<THREADS>(p.batch, flags, scan_storage);
    p.report.record_all<THREADS>(p.batch, repaired, [&](const Lookup& lookup) {
        if (p.repair) {
            store_index(p.batch.indices, p.batch.wide_indices, lookup.position, lookup.row);
        }
    });
    if (grid_thread(THREADS) == 0) {
        p.batch.flag_buffer->use_repaired = flags.unsorted;
    }
}

// A kernel of its own, because every block of the one before reads the offsets as they were given.
KERNEL(store_offsets, 1) {
    for (u64 bag = grid_thread(THREADS); bag <= p.batch.bags; bag += grid_size(THREADS)) {
        u32 offset = p.batch.flag_buffer->use_repaired ? p.batch.repaired_offsets[bag] : p.batch.offset((u32)bag);
        if (offset != p.batch.given_offset((u32)bag)) {
            store_index(p.batch.offsets, p.batch.wide_offsets, (u32)bag, offset);
        }
    }
}
