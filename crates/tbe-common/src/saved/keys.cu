// The keys of a `Saved`, when they are made with no help from the lookup's kernels, and those of merged batches.
#include "keys.cuh"

KERNEL(start_keys, 1) {
    if (grid_thread(THREADS) == 0) {
        init_flag_buffer(p.batch);
        p.header_init.write();
    }
    check_offsets<THREADS>(p.batch);
}

KERNEL(finish_keys, 4) {
    SHARED u32 scan_storage[THREADS / WARP];
    make_keys<THREADS>(p, take_flags(p.batch), scan_storage);
}

STRUCT(MergeOffsets);
STRUCT(AppendParams);

// Copies one batch to its offsets among merged ones. The lookups of a refused batch mean no row there.
KERNEL(append_keys, 1) {
    bool refused = p.part.header->refused;
    if (grid_thread(THREADS) == 0) {
        *p.merged.header = {p.part.header->step, refused && (p.is_first || p.merged.header->refused)};
    }
    for (u64 at = grid_thread(THREADS); at < p.part.gradient_row_count; at += grid_size(THREADS)) {
        p.merged.gradient_rows[p.offsets.gradient_rows + at] = {p.offsets.elements + p.part.gradient_rows[at].start,
                                                                p.part.gradient_rows[at].scale};
    }
    for (u64 at = grid_thread(THREADS); at < p.part.lookups; at += grid_size(THREADS)) {
        store_key(p.merged.keys, p.merged.wide_keys, p.offsets.lookups + at,
                  refused ? p.merged.no_row : p.part.key((u32)at));
        p.merged.positions[p.offsets.lookups + at] = (u32)p.offsets.gradient_rows + p.part.positions[at];
    }
}
