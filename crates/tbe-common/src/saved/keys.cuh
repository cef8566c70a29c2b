// Turns a batch into the gradient rows and the unsorted keys and positions of a `Saved`.
//
// A thread takes a lookup and finds its bag by binary search, so that long and short bags cost the same. The search's
// latency is the limit; a warp narrows it once for KEYS_PER_THREAD lookups per lane.
#pragma once
#include "bounds.cuh"
#include "saved.cuh"

STRUCT(KeysParams);

// The whole grid calls this, with the flags of a kernel that has looked at every offset.
template <u32 THREADS>
DEVICE void make_keys(const KeysParams& p, BoundsFlags flags, u32 (&scan_storage)[THREADS / WARP]) {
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
