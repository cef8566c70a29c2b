// Turns a batch into the unsorted keys, picks and sources of a `Saved`.
//
// A thread takes a lookup and finds its bag by search, so that long and short bags cost the same. The search's
// latency is the limit; a warp narrows it once for eight lookups per lane.
#include "bounds.cuh"
#include "saved.cuh"

constexpr u32 THREADS = 256;

struct Keys {
    Batch batch;
    Saved saved;  // whose keys and picks are the sort's input
    Opening opening;
    u64* zeros;  // what the sort needs cleared
    u64 zero_words;
    u32 by_lookup;
    u32 fatal;
    u32 own_guard;
};

// Only for keys that are made beside the lookup, whose kernel otherwise does this.
UNTYPED_KERNEL(start_keys, THREADS, 1, Keys) {
    if (grid_thread(THREADS) == 0) {
        open_guard(p.batch);
        p.opening.write();
    }
    inspect<THREADS>(p.batch);
}

UNTYPED_KERNEL(make_keys, THREADS, 4, Keys) {
    SHARED u32 of_warp[THREADS / WARP];
    Findings findings = p.own_guard ? take_findings(p.batch) : see_findings(p.batch);
    for (u64 word = grid_thread(THREADS); word < p.zero_words; word += grid_size(THREADS)) {
        p.zeros[word] = 0;
    }
    Batch batch = in_order<THREADS>(p.batch, findings, of_warp);
    bool bad = false;
    for (u64 bag = grid_thread(THREADS); bag <= batch.bags; bag += grid_size(THREADS)) {
        if (findings.faulty) {
            bad |= p.batch.given_offset((u32)bag) != batch.offset((u32)bag);
        }
        if (!p.by_lookup && bag < batch.bags) {
            p.saved.sources[bag] = {batch.output_of((u32)bag), batch.scale_of((u32)bag), 0};
        }
    }
    for_each_lookup<THREADS, 8, true>(batch, [&](const Lookup& lookup) {
        if (!lookup.exists) {
            return;
        }
        u32 at = lookup.position;
        bad |= lookup.bad;
        u64 key = lookup.row < 0 ? p.saved.no_row : batch.features[lookup.feature].table.first_row + lookup.row;
        store_key(p.saved.keys, p.saved.wide_keys, at, key);
        p.saved.picks[at] = p.by_lookup ? at : lookup.bag;
        if (!p.by_lookup) {
            return;
        }
        Source source = {};
        if (lookup.row >= 0) {
            source.gradient = batch.output_of(lookup.bag, at);
            source.scale = batch.scale_of(lookup.bag) * (batch.weights ? batch.weights[at] : 1.0f);
        }
        p.saved.sources[at] = source;
    });
    if (bad && p.fatal) {
        p.saved.header->refused = 1;
    }
}

struct Append {
    Saved part;
    Saved merged;
    u64 first_lookup;
    u64 first_source;
    u64 first_gradient;
    u32 is_first;
};

// Copies one batch to its place among merged ones. The lookups of a refused batch mean no row there.
UNTYPED_KERNEL(append_keys, THREADS, 1, Append) {
    bool refused = p.part.header->refused;
    if (grid_thread(THREADS) == 0) {
        *p.merged.header = {p.part.header->step, refused && (p.is_first || p.merged.header->refused)};
    }
    for (u64 at = grid_thread(THREADS); at < p.part.source_count; at += grid_size(THREADS)) {
        p.merged.sources[p.first_source + at] = {p.first_gradient + p.part.sources[at].gradient,
                                                 p.part.sources[at].scale, 0};
    }
    for (u64 at = grid_thread(THREADS); at < p.part.lookups; at += grid_size(THREADS)) {
        store_key(p.merged.keys, p.merged.wide_keys, p.first_lookup + at,
                  refused ? p.merged.no_row : p.part.key((u32)at));
        p.merged.picks[p.first_lookup + at] = (u32)p.first_source + p.part.picks[at];
    }
}
