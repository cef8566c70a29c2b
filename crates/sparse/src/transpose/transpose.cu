// The passes before and after the sort of lookups by row, which takes most of the time. A thread takes one lookup, or
// one run. Neighbours make almost the same binary searches, so those stay in cache, and memory bandwidth is the limit.
#include "segments/checks.cuh"

STRUCT(TransposeParams);

KERNEL(linearize, 1) {
    u64 features = p.first_rows.len - 1;
    i64 highest = ~0ull >> (64 - p.bits);
    for (u64 at = grid_thread(THREADS); at < p.indices.len; at += grid_size(THREADS)) {
        u64 row = 0;
        u64 origin = 0;
        if (p.offsets.len > 1) {
            u32 bag = last_where(0, (u32)p.offsets.len - 2, [&](u32 bag) { return (u64)p.offsets[bag] <= at; });
            u64 feature = p.map ? (u64)(u32)p.map[bag] >> p.sample_bits : bag / p.samples;
            if (p.kind == OriginKind::Bag) {
                origin = p.map ? p.map[bag] : feature << p.sample_bits | bag % p.samples;
            } else {
                origin = (p.kind == OriginKind::Position ? at : at - p.offsets[bag]) * features + feature;
            }
            if (feature < features) {
                i64 first = p.checks.length(p.first_rows, feature, highest);
                row = first + p.checks.length(p.indices, at, highest - first);
            } else {
                p.checks.report(Violation::Below, p.features_name, bag, (i64)feature, (i64)features);
            }
        }
        store_key(p.rows, p.indices.wide, at, row);
        store_key(p.keys, p.bits > 32, at, row);
        p.positions[at] = (u32)at;
        p.unsorted_origins[at] = origin;
    }
}

KERNEL(write_results, 1) {
    for (u64 at = grid_thread(THREADS); at < p.indices.len; at += grid_size(THREADS)) {
        store_key(p.sorted_rows, p.indices.wide, at, load_key(p.keys, p.bits > 32, at));
        store_key(p.origins, p.kind != OriginKind::Bag, at, p.unsorted_origins[p.positions[at]]);
    }
    u32 count = (u32)p.indices.len;
    u32 runs = p.ranks[count];
    auto start_of = [&](u64 run) {
        return run >= runs ? count : last_where(0, count, [&](u32 start) { return p.ranks[start] <= run; });
    };
    for (u64 run = grid_thread(THREADS); run <= p.capacity; run += grid_size(THREADS)) {
        u32 start = start_of(run);
        p.run_offsets[run] = start;
        if (run < p.capacity) {
            p.run_lengths[run] = start_of(run + 1) - start;
            store_key(p.distinct_rows, p.indices.wide, run, run < runs ? load_key(p.keys, p.bits > 32, start) : 0);
        } else {
            *p.runs = (u32)min<u64>(runs, p.capacity);
            if (runs > p.capacity) {
                p.checks.report(Violation::AtMost, p.runs_name, 0, runs, (i64)p.capacity);
            }
        }
    }
}
