// Turns a batch into the gradient rows and the unsorted keys and positions of a `Saved`.
//
// A thread takes a lookup and finds its bag by binary search, so that long and short bags cost the same. The search's
// latency is the limit; a warp narrows it once for KEYS_PER_THREAD lookups per lane.
#include "bounds.cuh"
#include "saved.cuh"

STRUCT(KeysParams);

// Only for keys that are made beside the lookup, whose kernel otherwise does this.
KERNEL(start_keys, 1) {
    if (grid_thread(THREADS) == 0) {
        init_flag_buffer(p.batch);
        p.header_init.write();
    }
    check_offsets<THREADS>(p.batch);
}

KERNEL(make_keys, 4) {
    SHARED u32 scan_storage[THREADS / WARP];
    BoundsFlags flags = p.owns_flags ? take_flags(p.batch) : peek_flags(p.batch);
    for (u64 word = grid_thread(THREADS); word < p.zero_words; word += grid_size(THREADS)) {
        p.zeros[word] = 0;
    }
    BatchParams batch = repair_offsets<THREADS>(p.batch, flags, scan_storage);
    bool out_of_bounds = false;
    for (u64 bag = grid_thread(THREADS); bag <= batch.bags; bag += grid_size(THREADS)) {
        if (flags.out_of_bounds) {
            out_of_bounds |= p.batch.given_offset((u32)bag) != batch.offset((u32)bag);
        }
        if (!p.per_lookup && bag < batch.bags) {
            p.saved.gradient_rows[bag] = {batch.output_of((u32)bag), batch.scale_of((u32)bag)};
        }
    }
    for_each_lookup<THREADS, KEYS_PER_THREAD, true>(batch, [&](const Lookup& lookup) {
        if (!lookup.exists) {
            return;
        }
        u32 at = lookup.position;
        out_of_bounds |= lookup.out_of_bounds;
        u64 key = lookup.row < 0 ? p.saved.no_row : batch.features[lookup.feature].table.first_row + lookup.row;
        store_key(p.saved.keys, p.saved.wide_keys, at, key);
        p.saved.positions[at] = p.per_lookup ? at : lookup.bag;
        if (!p.per_lookup) {
            return;
        }
        GradientRow gradient = {};
        if (lookup.row >= 0) {
            gradient.start = batch.output_of(lookup.bag, at);
            gradient.scale = batch.scale_of(lookup.bag) * (batch.weights ? batch.weights[at] : 1.0f);
        }
        p.saved.gradient_rows[at] = gradient;
    });
    if (out_of_bounds && p.fatal) {
        p.saved.header->refused = 1;
    }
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
